pub mod capture;
pub mod evolve;
pub mod history;
pub mod open;
pub mod reader;
pub mod state;
pub mod statements;
