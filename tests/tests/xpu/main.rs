//! The BKCL back end, through the real shim.
//!
//! The tests are ignored, as the stand-in SDKs need a C++ compiler: `ci/xpu` builds them and runs
//! each test on both. Those in `everywhere!` also run on real XPUs, where `ci/gpu` starts them.

#![allow(unsafe_code)]

/// Makes `NAME::old` and `NAME::new` from a function that is given the SDK.
macro_rules! on_stand_ins {
    (@with $name:ident $($real:item)?) => {
        mod $name {
            use crate::support::Sdk;

            #[test]
            #[ignore = "needs the stand-in SDKs of ci/xpu"]
            fn old() {
                super::$name(Sdk::Old);
            }

            #[test]
            #[ignore = "needs the stand-in SDKs of ci/xpu"]
            fn new() {
                super::$name(Sdk::New);
            }

            $($real)?
        }
    };
    ($(fn $name:ident($sdk:ident) $body:block)*) => {$(
        fn $name($sdk: crate::support::Sdk) $body
        on_stand_ins!(@with $name);
    )*};
}

/// As `on_stand_ins!`, with `NAME::on_real_xpus` too.
macro_rules! everywhere {
    ($(fn $name:ident($sdk:ident) $body:block)*) => {$(
        fn $name($sdk: crate::support::Sdk) $body
        on_stand_ins!(@with $name
            #[test]
            #[ignore = "needs two XPUs and the shim"]
            fn on_real_xpus() {
                super::$name(Sdk::Real);
            }
        );
    )*};
}

mod failures;
mod operations;
mod setup;
mod stuck;
mod support;
