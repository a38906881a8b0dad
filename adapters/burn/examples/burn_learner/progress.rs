//! A renderer that keeps each split's metrics, and may print them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use burn::train::logger::{EvaluationProgressLogger, TrainingProgressLogger};
use burn::train::metric::{MetricDefinition, MetricId, NumericEntry};
use burn::train::renderer::{
    EvaluationName, MetricState, MetricsRenderer, MetricsRendererEvaluation,
    MetricsRendererTraining,
};

#[derive(Default)]
pub struct Progress {
    prints: bool,
    names: HashMap<MetricId, String>,
    line: String,
    values: Arc<Mutex<Vec<f32>>>,
}

impl Progress {
    /// Also returns where the metrics will be.
    pub fn new(prints: bool) -> (Box<Self>, Arc<Mutex<Vec<f32>>>) {
        let this = Box::new(Self { prints, ..Self::default() });
        let values = this.values.clone();
        (this, values)
    }

    fn update(&mut self, state: MetricState) {
        let (MetricState::Generic(entry) | MetricState::Numeric(entry, _)) = state;
        if let Ok(NumericEntry::Final(value)) =
            NumericEntry::deserialize(&entry.serialized_entry.serialized)
        {
            self.line += &format!(" {} {value:.4}", self.names[&entry.metric_id].to_lowercase());
            self.values.lock().unwrap().push(value as f32);
        }
    }
}

impl MetricsRenderer for Progress {
    fn register_metric(&mut self, metric: MetricDefinition) {
        self.names.insert(metric.metric_id, metric.name.to_string());
    }

    fn manual_close(&mut self) {}
}

impl MetricsRendererTraining for Progress {
    fn update_train(&mut self, state: MetricState) {
        self.update(state);
    }

    fn update_valid(&mut self, state: MetricState) {
        self.update(state);
    }
}

impl TrainingProgressLogger for Progress {
    fn start_split(&mut self, split: &str, samples: usize) {
        self.line += &format!(" | {split} on {samples}:");
    }

    fn update_epoch(&mut self, epoch: usize) {
        let line = std::mem::take(&mut self.line);
        if self.prints {
            println!("epoch {epoch}{line}");
        }
    }

    fn start(&mut self, _: usize, _: usize, _: Option<usize>, _: Option<&str>) {}
    fn update_split(&mut self, _: usize) {}
    fn end_split(&mut self) {}
    fn end(&mut self) {}
    fn log_event_training(&mut self, _: String) {}
}

impl MetricsRendererEvaluation for Progress {
    fn update_test(&mut self, _: EvaluationName, _: MetricState) {}
}

impl EvaluationProgressLogger for Progress {
    fn start_global_progress(&mut self, _: usize) {}
    fn start_test(&mut self, _: &str, _: usize) {}
    fn update_test_progress(&mut self, _: usize) {}
    fn end_test(&mut self) {}
    fn end_global_progress(&mut self) {}
    fn log_event_evaluation(&mut self, _: String) {}
}
