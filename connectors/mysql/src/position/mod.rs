pub mod gtid;
pub mod offset;
