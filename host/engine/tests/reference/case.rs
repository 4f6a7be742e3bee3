//! One reference model with its adapter and its batch. `FTHOST_REFERENCE` names another folder made by
//! `make_reference.py`, in place of `tests/reference`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use fthost_backend::{Cpu, DType, Device, Kernels};
use fthost_engine::{
    Engine, Environment, Lora, LoraInit, Plan, Planner, ProcessGroup, Row, RowSize, Rows, Sft, TrainPass, Workload,
    load_model,
};
use fthost_files::Files;
use fthost_model::{
    BaseModel, HeadOutput, LoraLayout, LoraSpec, ModelSpec, Noise, SavedAdapter, Storage, Targets, TensorFiles,
    TrainableTokens,
};
use fthost_types::{AdamWConfig, Bytes, DeviceKind, Grants, Offload, Result};
use safetensors::SafeTensors;
use serde_json::Value;

const THREADS: usize = 2;

pub fn reference_folder() -> PathBuf {
    let usual = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference");
    std::env::var_os("FTHOST_REFERENCE").map_or(usual, PathBuf::from)
}

/// The names of all the reference models.
pub fn families() -> Vec<String> {
    let folders = fs::read_dir(reference_folder()).unwrap().map(|entry| entry.unwrap().path());
    let models = folders.filter(|folder| folder.join("expected.json").exists());
    let mut names: Vec<_> = models.map(|folder| folder.file_name().unwrap().to_str().unwrap().to_owned()).collect();
    names.sort();
    assert!(names.iter().any(|name| name == "llama"), "{names:?}");
    names
}

pub fn read_json(path: PathBuf) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Reads a row that has `input_ids` and `labels`.
pub fn read_row(row: &Value) -> Row {
    // A label of -100 is no `u64`, and so becomes `None`.
    let ids = |list: &Value| -> Vec<_> {
        list.as_array().unwrap().iter().map(|id| id.as_u64().map(|id| id as u32)).collect()
    };
    Row { ids: ids(&row["input_ids"]).into_iter().flatten().collect(), labels: ids(&row["labels"]), ..Row::default() }
}

/// Reads the f32 tensor `name` from the bytes of a safetensors file.
pub fn floats(file: &[u8], name: &str) -> Vec<f32> {
    let tensor = SafeTensors::deserialize(file).unwrap().tensor(name).unwrap();
    tensor.data().as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect()
}

/// The optimizer settings that the reference data was made with.
pub fn adamw(learning_rate: f64) -> AdamWConfig {
    AdamWConfig { learning_rate, betas: [0.9, 0.999], epsilon: 1e-8, weight_decay: 0.01, max_grad_norm: Some(1.0) }
}

/// ‖found − expected‖ / ‖expected‖
pub fn relative_error(found: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(found.len(), expected.len());
    let squared_error: f64 = found.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    let squared_norm: f64 = expected.iter().map(|value| f64::from(*value).powi(2)).sum();
    (squared_error / squared_norm).sqrt()
}

pub fn cpu(plan: &Plan) -> Box<Device> {
    Box::new(Cpu::device(plan.layout, THREADS, Kernels::fastest()).unwrap())
}

pub struct RowList(pub Vec<Row>);

impl Rows for RowList {
    fn count(&self) -> usize {
        self.0.len()
    }

    fn size(&self, index: usize) -> RowSize {
        let row = &self.0[index];
        RowSize { tokens: row.ids.len(), labels: row.labels.iter().flatten().count() }
    }

    fn read(&self, index: usize) -> Result<Row> {
        Ok(self.0[index].clone())
    }
}

pub struct Case {
    pub folder: PathBuf,
    pub base: Rc<BaseModel>,
    pub lora: Lora,
    pub storage: Storage,
    pub device_kind: DeviceKind,
    pub cutoff_len: usize,
    pub trains: bool,
    pub samples: bool,
    pub noise: Noise,
    pub group_output: Option<HeadOutput>,
    pub rows: RowList,
}

impl Case {
    pub fn new(family: &str, activations: DType) -> Self {
        let folder = reference_folder().join(family);
        let base = Rc::new(open_base(&folder));
        let adapter = open_adapter(&folder);
        let layout = LoraLayout::new(&base, &adapter.spec).unwrap();
        let lora = Lora {
            base: Rc::clone(&base),
            layout,
            init: LoraInit::Saved(Rc::new(adapter)),
            loraplus_lr_ratio: None,
            value_head: None,
        };

        let rows = RowList(read_json(folder.join("batch.json")).as_array().unwrap().iter().map(read_row).collect());
        let storage = Storage { activations, quantization: None, offload: Offload::None };
        Self {
            folder,
            base,
            lora,
            storage,
            device_kind: DeviceKind::Cpu,
            cutoff_len: 256,
            trains: true,
            samples: false,
            noise: Noise::DROPOUT,
            group_output: None,
            rows,
        }
    }

    /// Replaces the saved adapter with a new one of rank 8.
    pub fn with_new_adapter(mut self, targets: Targets, dropout: f64) -> Self {
        let spec = LoraSpec {
            rank: 8,
            alpha: 16.0,
            rank_pattern: BTreeMap::new(),
            alpha_pattern: BTreeMap::new(),
            dropout,
            rank_stabilized: false,
            is_dora: false,
            targets,
            trained_modules: Default::default(),
        };
        self.lora.layout = LoraLayout::new(&self.base, &spec).unwrap();
        self.lora.init = LoraInit::Seed(42);
        self
    }

    /// Makes a new adapter also train `modules` whole, and the rows of the tokens `ids`.
    pub fn with_trained_modules(mut self, modules: &[impl ToString], ids: &[u32]) -> Self {
        let mut spec = self.lora.layout.spec.clone();
        spec.trained_modules.modules_to_save = modules.iter().map(ToString::to_string).collect();
        if !ids.is_empty() {
            spec.trained_modules.tokens = TrainableTokens::InEmbeddingAndHead(ids.to_vec());
        }
        self.lora.layout = LoraLayout::new(&self.base, &spec).unwrap();
        self
    }

    /// Makes a new adapter DoRA.
    pub fn with_dora(mut self) -> Self {
        let spec = LoraSpec { is_dora: true, ..self.lora.layout.spec.clone() };
        self.lora.layout = LoraLayout::new(&self.base, &spec).unwrap();
        self
    }

    /// The plans from leanest to fastest.
    pub fn plans(&self) -> Vec<Plan> {
        let workload = Workload {
            base: &self.base,
            storage: self.storage,
            tuning: &self.lora,
            cutoff_len: self.cutoff_len,
            rows_per_rank: 2,
            trains: self.trains,
            noise: self.noise,
            group_output: self.group_output,
            samples: self.samples,
            new_tokens_past_cutoff: None,
            sampling_width: 256,
        };
        let environment = Environment {
            device_kind: self.device_kind,
            threads: THREADS,
            world_size: 1,
            offloads_to_tmpfs: false,
            tokenizer_bytes: Bytes::ZERO,
            data_bytes: Bytes::ZERO,
        };
        Planner::new(workload, environment).unwrap().frontier(Bytes::MAX, None).unwrap()
    }

    pub fn with_engine<T>(&self, device: &mut Device, plan: &Plan, work: impl FnOnce(&mut Engine) -> T) -> T {
        self.with_engine_in_group(device, &ProcessGroup::alone(), plan, work)
    }

    pub fn with_engine_in_group<T>(
        &self,
        device: &mut Device,
        group: &ProcessGroup,
        plan: &Plan,
        work: impl FnOnce(&mut Engine) -> T,
    ) -> T {
        let model = load_model(device, &self.base, self.storage).unwrap();
        work(&mut Engine::new(device, group, &model, &self.lora, plan).unwrap())
    }

    /// Accumulates the gradient of the mean loss over all the rows, and returns the log-probabilities of this rank's.
    pub fn forward_backward(&self, engine: &mut Engine) -> Vec<f32> {
        let pass = TrainPass { seed: 42, step: 0, temperature: 1.0, returns_log_probs: true };
        engine.forward_backward(&self.rows, &Sft, pass).unwrap().into_iter().flatten().flatten().collect()
    }
}

/// Returns the log-probabilities and the gradients, from a device that has exactly the plan's arena.
pub fn forward_backward(case: &Case, plan: &Plan) -> (Vec<f32>, Vec<f32>) {
    case.with_engine(&mut cpu(plan), plan, |engine| (case.forward_backward(engine), read_grads(engine)))
}

/// Opens the model in the folder of a reference.
pub fn open_base(reference: &Path) -> BaseModel {
    let model = Files::new(Grants::Everything).folder(&reference.join("model")).unwrap();
    BaseModel::new(ModelSpec::read(&model).unwrap(), Some(TensorFiles::of_model(&model).unwrap())).unwrap()
}

/// Opens the adapter in the folder of a reference.
pub fn open_adapter(reference: &Path) -> SavedAdapter {
    SavedAdapter::open(&Files::new(Grants::Everything).folder(&reference.join("adapter")).unwrap()).unwrap()
}

pub fn read_values(engine: &mut Engine) -> Vec<f32> {
    let values = engine.params().values;
    engine.device().read(values).unwrap()
}

pub fn read_grads(engine: &mut Engine) -> Vec<f32> {
    let grads = engine.params().grads;
    engine.device().read(grads).unwrap()
}
