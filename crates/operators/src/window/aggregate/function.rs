//! Reads an aggregate call, and picks the function that computes it for its argument's type.

use pipeline_api::{ColumnType, did_you_mean};
use pipeline_expressions::{SqlError, Syntax};

use crate::operator::ArgumentUse;

const NAMES: [&str; 7] = ["COUNT", "SUM", "AVG", "MIN", "MAX", "FIRST_VALUE", "LAST_VALUE"];
/// The mean of exact numbers has at least this many digits after the point.
const MEAN_SCALE: u8 = 6;

/// An item of `aggregate`, before its argument has a type.
pub struct AggregateCall {
    name: String,
    pub is_distinct: bool,
    /// The argument is NULL for a row that the call's FILTER leaves out. Only a plain `COUNT(*)` has none.
    pub argument: Option<Syntax>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Function {
    /// `COUNT(*)`. Every other function has an argument, and passes over NULL.
    CountRows,
    Count,
    CountDistinct,
    Sum {
        is_integer: bool,
    },
    Mean {
        more_digits: u8,
    },
    FloatSum {
        is_mean: bool,
    },
    /// This takes the place of a `FloatSum` where rows are taken out again.
    WideSum {
        is_mean: bool,
    },
    Extreme(Extreme),
}

/// MIN and MAX or, by time, FIRST_VALUE and LAST_VALUE.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Extreme {
    pub is_by_time: bool,
    pub is_greatest: bool,
}

pub struct TypedFunction {
    pub function: Function,
    pub result_type: ColumnType,
}

impl AggregateCall {
    pub fn read(syntax: &Syntax) -> Result<Self, SqlError> {
        let Some(call) = syntax.as_aggregate() else {
            let fix =
                "write one call for each item, such as SUM(amount) AS total; `projection` can compute with the results";
            return Err(SqlError::new("there is no aggregate call in", fix).about(syntax));
        };
        if !NAMES.contains(&call.function.as_str()) {
            return Err(SqlError::new("unknown aggregate", did_you_mean(&call.function, NAMES)).about(&call.function));
        }
        let is_star = call.argument.is_none();
        let is_valid =
            if call.function == "COUNT" { !(call.is_distinct && is_star) } else { !(call.is_distinct || is_star) };
        if !is_valid {
            let error = SqlError::new("only COUNT takes `*` or DISTINCT, and not both:", "give it a plain argument");
            return Err(error.about(syntax));
        }

        let argument = match call.filter {
            Some(filter) => Some(call.argument.unwrap_or_else(Syntax::truth).only_if(filter)),
            None => call.argument,
        };
        Ok(Self { name: call.function, is_distinct: call.is_distinct, argument })
    }

    /// Whether the result depends on the order of the rows' times.
    pub fn is_by_time(&self) -> bool {
        matches!(self.name.as_str(), "FIRST_VALUE" | "LAST_VALUE")
    }

    pub fn resolve(&self, argument_type: Option<&ColumnType>) -> Result<TypedFunction, SqlError> {
        let typed = |function, result_type| Ok(TypedFunction { function, result_type });
        let decimal = |scale| ColumnType::Decimal { precision: 38, scale };
        let Some(ty) = argument_type else { return typed(Function::CountRows, ColumnType::Int64) };

        let name = self.name.as_str();
        match (name, ty.digits()) {
            ("COUNT", _) if self.is_distinct => typed(Function::CountDistinct, ColumnType::Int64),
            ("COUNT", _) => typed(Function::Count, ColumnType::Int64),
            ("SUM", _) if ty.is_integer() => typed(Function::Sum { is_integer: true }, ColumnType::Int64),
            ("SUM", Some((_, scale))) => typed(Function::Sum { is_integer: false }, decimal(scale)),
            ("AVG", Some((_, scale))) => {
                typed(Function::Mean { more_digits: MEAN_SCALE.saturating_sub(scale) }, decimal(scale.max(MEAN_SCALE)))
            }
            ("SUM" | "AVG", _) if ty.is_float() => {
                typed(Function::FloatSum { is_mean: name == "AVG" }, ColumnType::Float64)
            }
            ("SUM" | "AVG", _) => {
                Err(SqlError::new(format!("{name} needs a number, and is given {ty} by"), "CAST its argument"))
            }
            _ => {
                let extreme =
                    Extreme { is_by_time: self.is_by_time(), is_greatest: matches!(name, "MAX" | "LAST_VALUE") };
                typed(Function::Extreme(extreme), ty.clone())
            }
        }
    }
}

impl Function {
    pub fn is_count(self) -> bool {
        matches!(self, Self::CountRows | Self::Count | Self::CountDistinct)
    }

    pub fn argument_use(self) -> ArgumentUse {
        match self {
            Self::CountRows | Self::Count => ArgumentUse::Presence,
            Self::CountDistinct => ArgumentUse::Equality,
            _ => ArgumentUse::Value,
        }
    }
}
