//! What a call is: its kind and arguments, its form between ranks, and which bytes go where.
//!
//! Every match on a [`Collective`] is exhaustive, so the compiler lists what a new one needs.

mod algorithm;
mod blocks;
mod call;
mod data;
mod kinds;
mod label;
mod request;
mod signature;

pub(crate) use algorithm::Algorithm;
pub(crate) use blocks::{Blocks, Pairwise};
pub(crate) use call::{Call, disagreement};
pub(crate) use data::Data;
pub(crate) use kinds::{Allocation, Collective, Counts, Direction, Message, Op, VecCollective};
pub(crate) use label::Label;
pub(crate) use request::{GroupSignature, OwnedRequest, Request, weight};
pub(crate) use signature::Signature;
