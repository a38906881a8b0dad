//! A classifier that tells which of three rings a point is in. Nothing in here knows of ranks.

use burn::data::dataloader::batcher::Batcher;
use burn::module::Module;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::tensor::activation::silu;
use burn::tensor::{Device, Int, Tensor, TensorData};
use burn::train::{ClassificationOutput, InferenceStep, TrainOutput, TrainStep};

pub type Point = [f32; 2];
pub type Batch = (Tensor<2>, Tensor<1, Int>);

pub struct Rings;

impl Batcher<Point, Batch> for Rings {
    fn batch(&self, points: Vec<Point>, device: &Device) -> Batch {
        let rings = points.iter().map(|&[x, y]| ((x.hypot(y) / 0.9) as i32).min(2)).collect();
        (
            Tensor::from_data(TensorData::new(points.concat(), [points.len(), 2]), device),
            Tensor::from_data(TensorData::new(rings, [points.len()]), device),
        )
    }
}

#[derive(Module, Debug)]
pub struct Model {
    hidden: Linear,
    output: Linear,
}

impl Model {
    pub fn new(device: &Device) -> Self {
        Self {
            hidden: LinearConfig::new(2, 32).init(device),
            output: LinearConfig::new(32, 3).init(device),
        }
    }

    pub fn weights(&self) -> Vec<f32> {
        let mut weights = Vec::new();
        for layer in [&self.hidden, &self.output] {
            weights.extend(layer.weight.to_data().iter::<f32>());
            if let Some(bias) = &layer.bias {
                weights.extend(bias.to_data().iter::<f32>());
            }
        }
        weights
    }
}

impl InferenceStep for Model {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, (points, rings): Batch) -> ClassificationOutput {
        let logits = self.output.forward(silu(self.hidden.forward(points)));
        let loss = CrossEntropyLossConfig::new().init(&logits.device());
        ClassificationOutput::new(loss.forward(logits.clone(), rings.clone()), logits, rings)
    }
}

impl TrainStep for Model {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> TrainOutput<ClassificationOutput> {
        let output = InferenceStep::step(self, batch);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}
