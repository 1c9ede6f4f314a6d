pub type Outcome = Result<(), &'static str>;

pub const DAMAGED: &str = "the value is damaged, or not of the column's type";
