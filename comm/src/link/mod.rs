//! How bytes and signals get from one rank to another.

pub(crate) mod shm;
