//! Reading only one rank's part of each tensor.
#![allow(unsafe_code)]

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::safetensors::MmapedSafetensors;
use candle_core::{DType, Device, Tensor};

pub struct Weights {
    file: MmapedSafetensors,
    device: Device,
    /// Of all parts so far.
    pub elements: usize,
}

impl Weights {
    pub fn open(path: &Path, device: &Device) -> Result<Self> {
        // SAFETY: nothing changes a model's file while it is being loaded.
        let file = unsafe { MmapedSafetensors::new(path) }
            .with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { file, device: device.clone(), elements: 0 })
    }

    /// The `stretches` along `dim`, joined, of the vector or matrix `name`, which has this `shape`.
    pub fn part(
        &mut self,
        name: &str,
        shape: &[usize],
        dim: usize,
        stretches: &[Range<usize>],
    ) -> Result<Tensor> {
        let whole =
            self.file.get(&format!("transformer.{name}")).or_else(|_| self.file.get(name))?;
        ensure!(
            whole.shape() == shape,
            "{name} has the shape {:?}, but config.json says {shape:?}",
            whole.shape()
        );
        let dtype = DType::try_from(whole.dtype())?;
        let step = shape[dim + 1..].iter().product::<usize>() * dtype.size_in_bytes();
        let mut bytes = Vec::new();
        for row in whole.data().chunks((shape[dim] * step).max(1)) {
            stretches.iter().for_each(|stretch| {
                bytes.extend_from_slice(&row[stretch.start * step..stretch.end * step])
            });
        }
        let mut shape = shape.to_vec();
        shape[dim] = stretches.iter().map(Range::len).sum();
        self.elements += shape.iter().product::<usize>();
        Ok(Tensor::from_raw_buffer(&bytes, dtype, &shape, &self.device)?.to_dtype(DType::F32)?)
    }

    pub fn whole(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.part(name, shape, 0, std::slice::from_ref(&(0..shape[0])))
    }
}
