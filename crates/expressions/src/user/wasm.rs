//! Runs a function of a WebAssembly module.
//!
//! **Invariant.** Each call has an instance of its own, with no imports. So a function keeps nothing between calls, and
//! reaches nothing outside. Its limit on time counts instructions, and so is the same on every machine.

use std::path::Path;
use std::sync::Arc;

use arrow_array::ArrayRef;
use pipeline_core::{Column, ColumnType, Error};
use pipeline_options::Problem;
use sha2::{Digest, Sha256};
use wasmi::{
    CompilationMode, Config, Engine, Linker, Memory, Module, Store, StoreLimits, StoreLimitsBuilder, TrapCode,
    TypedFunc,
};

use super::columns;
use crate::error::Cause;
use crate::eval::failure::OUT_OF_TIME;
use crate::eval::kernel::{Arguments, per_column};
use crate::eval::term::{Term, TermResult};

const MAX_MODULE_BYTES: u64 = 32 << 20;
const MAX_MEMORY_BYTES: usize = 64 << 20;
const MAX_TABLE_ELEMENTS: usize = 1 << 20;
/// A batch that needs more is tried in smaller parts, so a single row may take all of the first.
const FUEL_PER_CALL: u64 = 10_000_000;
const FUEL_PER_ROW: u64 = 2000;

#[derive(Debug)]
pub struct WasmFunction {
    module: Module,
    name: String,
    arguments: Vec<ColumnType>,
    returns: ColumnType,
    /// Of the module's bytes.
    pub digest: String,
}

struct Instance {
    store: Store<StoreLimits>,
    memory: Memory,
    allocate: TypedFunc<u32, u32>,
    function: TypedFunc<(u32, u32), u32>,
}

impl WasmFunction {
    pub fn load(path: &Path, name: &str, arguments: &[Column], returns: &ColumnType) -> Result<Self, Problem> {
        let arguments: Vec<ColumnType> = arguments.iter().map(|argument| argument.ty.clone()).collect();
        if let Some(ty) = arguments.iter().chain([returns]).find(|ty| !columns::TYPES.contains(ty)) {
            let problem = Problem::error(format!("a WebAssembly function cannot take or return {ty}"));
            return Err(problem.fix("use BOOLEAN, BIGINT, DOUBLE, STRING or BYTES"));
        }
        let unreadable =
            |cause| Problem::from(Error::io("read", path, cause)).fix("a path starts at this file's folder");
        if std::fs::metadata(path).map_err(unreadable)?.len() > MAX_MODULE_BYTES {
            return Err(Problem::error("the module is larger than the limit of 32 MiB").fix("build it for release"));
        }
        let bytes = std::fs::read(path).map_err(unreadable)?;

        let unusable = |cause: wasmi::Error| {
            let cause = cause.to_string();
            Problem::error(format!("the module cannot be used: {:.300}", cause.lines().next().unwrap_or_default())).fix(
                format!(
                    "it must import nothing, take up to 64 MiB, and export `memory`, `allocate` and `{name}`. \
                 Build it for wasm32-unknown-unknown, as docs/reference/functions.md shows"
                ),
            )
        };
        let mut config = Config::default();
        config.consume_fuel(true).compilation_mode(CompilationMode::Eager);
        let module = Module::new(&Engine::new(&config), &bytes).map_err(unusable)?;
        let digest = hex::encode(Sha256::digest(&bytes));
        let function = Self { module, name: name.to_owned(), arguments, returns: returns.clone(), digest };
        function.instantiate(0).map_err(unusable)?;
        Ok(function)
    }

    /// The terms must have the types of its arguments.
    pub fn term(self: &Arc<Self>, arguments: &[Term]) -> TermResult {
        let function = self.clone();
        per_column(arguments, self.returns.clone(), move |arguments| function.call(arguments))
    }

    fn instantiate(&self, rows: usize) -> Result<Instance, wasmi::Error> {
        let limits = StoreLimitsBuilder::new().memory_size(MAX_MEMORY_BYTES).table_elements(MAX_TABLE_ELEMENTS);
        let mut store = Store::new(self.module.engine(), limits.memories(1).tables(4).build());
        store.limiter(|limits| limits);
        store.set_fuel(FUEL_PER_CALL + FUEL_PER_ROW * rows as u64)?;

        let instance = Linker::new(self.module.engine()).instantiate_and_start(&mut store, &self.module)?;
        let memory = instance.get_memory(&store, "memory").ok_or_else(|| wasmi::Error::new("it exports no memory"))?;
        let allocate = instance.get_typed_func(&store, "allocate")?;
        let function = instance.get_typed_func(&store, &self.name)?;
        Ok(Instance { store, memory, allocate, function })
    }

    fn call(&self, arguments: &Arguments) -> Result<ArrayRef, Cause> {
        let mut input = Vec::new();
        for (index, ty) in self.arguments.iter().enumerate() {
            columns::write(ty, &arguments.expanded(index)?, &mut input);
        }
        let Instance { mut store, memory, allocate, function } = self.instantiate(arguments.rows).map_err(cause_of)?;
        let start = allocate.call(&mut store, input.len() as u32).map_err(cause_of)?;
        memory.write(&mut store, start as usize, &input).map_err(|_| "the function has no memory for its arguments")?;
        let result = function.call(&mut store, (arguments.rows as u32, start)).map_err(cause_of)?;
        columns::read(&self.returns, arguments.rows, memory.data(&store).get(result as usize..).unwrap_or_default())
    }
}

fn cause_of(error: wasmi::Error) -> Cause {
    match error.as_trap_code() {
        Some(TrapCode::OutOfFuel) => OUT_OF_TIME,
        _ => "the function has trapped, as on a panic or when its 64 MiB of memory are full",
    }
}
