//! Nodes of candle's graph whose value is given, and whose backward pass is a closure.

use std::sync::Mutex;

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, DType, Device, Layout, Result, Shape, Storage,
    Tensor, Var,
};

use crate::error::invalid;
use crate::lock;

/// What a node's forward pass returns.
pub struct Value(Mutex<Option<Storage>>, Shape);

impl Value {
    pub fn new(storage: Storage, shape: Shape) -> Self {
        Self(Mutex::new(Some(storage)), shape)
    }

    pub fn copy_of(tensor: &Tensor) -> Result<Self> {
        let mut tensor = tensor.detach();
        if !tensor.is_contiguous() || tensor.layout().start_offset() > 0 {
            tensor = tensor.force_contiguous()?;
        }
        let (storage, layout) = tensor.storage_and_layout();
        Ok(Self::new(storage.try_clone(layout)?, tensor.shape().clone()))
    }

    fn on_cpu(&self) -> Result<(CpuStorage, Shape)> {
        match lock(&self.0).take() {
            Some(Storage::Cpu(storage)) => Ok((storage, self.1.clone())),
            _ => Err(invalid("a layer's input and output are on different devices")),
        }
    }

    fn on_gpu(&self) -> Result<(CudaStorage, Shape)> {
        match lock(&self.0).take() {
            Some(Storage::Cuda(storage)) => Ok((storage, self.1.clone())),
            _ => Err(invalid("a layer's input and output are on different devices")),
        }
    }
}

/// candle visits only nodes that depend on a variable, so hooks depend on this one.
pub fn root(device: &Device) -> Result<Tensor> {
    Ok(Var::zeros((), DType::F32, device)?.into_inner())
}

/// A node that depends on `input`. `backward` gets the input, the node and its gradient, and returns
/// the input's gradient.
pub fn derived(
    input: &Tensor,
    value: Value,
    backward: impl Fn([&Tensor; 3]) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    input.apply_op1(Node(value, backward))
}

/// A tensor whose whole gradient goes to `receive` as soon as the backward pass has it. `parent` is
/// a [`root`], or a hook with a root's value, whose own turn comes after all the hooks on it.
pub fn hooked(
    parent: &Tensor,
    value: Value,
    receive: impl Fn(&Tensor) -> Result<()> + Send + Sync + 'static,
) -> Result<Tensor> {
    // candle panics at a node that has got no gradient, so the parent gets its own zero.
    derived(parent, value, move |[parent, _, gradient]| receive(gradient).map(|()| parent.detach()))
}

/// As [`derived`], for a node that is also a hook on `parent`.
pub fn derived_and_hooked(
    input: &Tensor,
    parent: &Tensor,
    value: Value,
    backward: impl Fn([&Tensor; 3]) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    input.apply_op2(parent, Node(value, backward))
}

struct Node<F>(Value, F);

impl<F: Fn([&Tensor; 3]) -> Result<Tensor>> CustomOp1 for Node<F> {
    fn name(&self) -> &'static str {
        "leancomm"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        self.0.on_cpu()
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        self.0.on_gpu()
    }

    fn bwd(&self, input: &Tensor, output: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        self.1([input, output, gradient]).map(Some)
    }
}

impl<F: Fn([&Tensor; 3]) -> Result<Tensor>> CustomOp2 for Node<F> {
    fn name(&self) -> &'static str {
        "leancomm"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        self.0.on_cpu()
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        self.0.on_gpu()
    }

    fn bwd(
        &self,
        input: &Tensor,
        parent: &Tensor,
        output: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        Ok((Some(self.1([input, output, gradient])?), Some(parent.detach())))
    }
}

/// The scalar whose backward pass starts at `output` with this `gradient`.
pub fn seeded(output: &Tensor, gradient: &Tensor) -> Result<Tensor> {
    output.mul(&gradient.detach())?.sum_all()
}
