//! Listing a module's tensors.
//!
//! Their ids are random on each rank, so they go by their paths, in the order of burn's visit.

use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::{Bool, DType, Int, Tensor};
use leancomm_training::Parameter;

#[derive(Default)]
struct Inventory {
    path: Vec<String>,
    parameters: Vec<Parameter>,
}

impl Inventory {
    fn add(&mut self, shape: &[usize], dtype: DType) {
        let element = if let DType::QFloat(scheme) = dtype {
            format!("{scheme:?}")
        } else {
            dtype.name().to_owned()
        };
        self.parameters.push(Parameter::new(&self.path.join("."), shape, &element, dtype.size()));
    }
}

impl ModuleVisitor for Inventory {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.add(&param.dims(), param.dtype());
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(&param.dims(), param.dtype());
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.add(&param.dims(), param.dtype());
    }
}

pub fn parameters(module: &impl Module) -> Vec<Parameter> {
    let mut inventory = Inventory::default();
    module.visit(&mut inventory);
    inventory.parameters
}
