//! Reads an aggregate call, and picks the function that computes it for its argument's type.

use pipeline_api::{ColumnType, did_you_mean};
use pipeline_expressions::{AGGREGATES, Aggregate, Compiled, Scope, SqlError, Syntax};

use super::lists::List;
use super::spread::Spread;
use crate::operator::ArgumentUse;
use crate::rule::compile_for_equality;

/// The mean of exact numbers has at least this many digits after the point.
const MEAN_SCALE: u8 = 6;

/// An item of `aggregate`, before its argument has a type.
pub struct AggregateCall {
    /// The expressions whose order decides the result.
    ranks: Vec<Syntax>,
    name: String,
    is_distinct: bool,
    /// The argument is NULL for a row that the call's FILTER leaves out. Only a plain `COUNT(*)` has none.
    ///
    /// A function that needs several values of a row gets them as one ROW, with those that it orders by first.
    pub argument: Option<Syntax>,
    is_descending: bool,
    /// The second argument of a percentile.
    fraction: f64,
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
    Spread(Spread),
    List(List),
    Percentile {
        fraction: f64,
    },
}

/// MIN and MAX, MIN_BY and MAX_BY or, by time, FIRST_VALUE and LAST_VALUE.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Extreme {
    pub is_by_time: bool,
    pub is_greatest: bool,
    /// The argument is a ROW of what is compared and what is returned.
    pub is_paired: bool,
}

pub struct TypedFunction {
    pub function: Function,
    pub result_type: ColumnType,
    pub argument: Option<Compiled>,
}

impl AggregateCall {
    pub fn read(syntax: &Syntax) -> Result<Self, SqlError> {
        let Some(call) = syntax.as_aggregate() else {
            let fix = "write one call for each item, such as SUM(amount) AS total, with no OVER or NULLS clause; `projection` can \
                 compute with the results";
            return Err(SqlError::new("there is no aggregate call in", fix).about(syntax));
        };
        if !AGGREGATES.contains(&call.function.as_str()) {
            return Err(
                SqlError::new("unknown aggregate", did_you_mean(&call.function, AGGREGATES)).about(&call.function)
            );
        }
        check_form(&call).map_err(|error| error.about(syntax))?;

        let Aggregate { function: name, argument, second_argument, order, is_distinct, filter } = call;
        let is_descending = order.iter().any(|(_, is_descending)| *is_descending);
        let fraction = second_argument.as_ref().and_then(Syntax::as_number).unwrap_or(0.0);
        let mut ranks = Vec::from_iter(order.iter().map(|(term, _)| term.clone()));
        match name.as_str() {
            "MIN" | "MAX" => ranks.extend(argument.clone()),
            "MIN_BY" | "MAX_BY" => ranks.extend(second_argument.clone()),
            _ => {}
        }
        let ordered =
            |values: Vec<Syntax>| Syntax::row(order.iter().map(|(term, _)| term.clone()).chain(values).collect());
        let argument = argument.map(|value| match (name.as_str(), second_argument) {
            ("MIN_BY" | "MAX_BY", Some(rank)) => ordered(vec![rank.clone(), value]).only_if(rank.is_not_null()),
            ("ARRAY_AGG", _) => ordered(vec![value]),
            ("LISTAGG", separator) => ordered(vec![value.clone(), separator.unwrap_or_else(|| Syntax::text(","))])
                .only_if(value.is_not_null()),
            _ => value,
        });
        let argument = match filter {
            Some(filter) => Some(argument.unwrap_or_else(Syntax::truth).only_if(filter)),
            None => argument,
        };
        Ok(Self { name, is_distinct, argument, ranks, is_descending, fraction })
    }

    /// Whether it computes with doubles, whichever number it is given.
    fn takes_doubles(&self) -> bool {
        self.name == "APPROX_PERCENTILE" || Spread::named(&self.name).is_some()
    }

    /// Whether the result depends on the order of the rows' times.
    pub fn is_by_time(&self) -> bool {
        matches!(self.name.as_str(), "FIRST_VALUE" | "LAST_VALUE")
    }

    pub fn compile(&self, scope: &Scope) -> Result<TypedFunction, SqlError> {
        for rank in &self.ranks {
            SqlError::check_text_order(scope.compile(rank)?.comparison.as_ref()).map_err(|error| error.about(rank))?;
        }
        let argument = match &self.argument {
            Some(argument) if self.takes_doubles() && scope.compile(argument)?.ty.is_number() => {
                Some(scope.compile_key(argument, &ColumnType::Float64, false)?)
            }
            Some(argument) if self.is_distinct => Some(compile_for_equality(scope, argument)?),
            Some(argument) => Some(scope.compile(argument)?),
            None => None,
        };
        let (function, result_type) = self.resolve(argument.as_ref().map(|argument| &argument.ty))?;
        Ok(TypedFunction { function, result_type, argument })
    }

    /// Returns the function, and the type of its result.
    fn resolve(&self, argument_type: Option<&ColumnType>) -> Result<(Function, ColumnType), SqlError> {
        let typed = |function, result_type| Ok((function, result_type));
        let decimal = |scale| ColumnType::Decimal { precision: 38, scale };
        let Some(ty) = argument_type else { return typed(Function::CountRows, ColumnType::Int64) };

        let name = self.name.as_str();
        let last_fields = match ty {
            ColumnType::Row(fields) => Vec::from_iter(fields.iter().rev().map(|field| &field.ty)),
            _ => Vec::new(),
        };
        let list = |is_text| {
            Function::List(List { is_text, is_distinct: self.is_distinct, is_descending: self.is_descending })
        };
        match (name, ty.digits()) {
            ("MIN_BY" | "MAX_BY", _) if let [value, _] = last_fields[..] => {
                let extreme = Extreme { is_by_time: false, is_greatest: name == "MAX_BY", is_paired: true };
                typed(Function::Extreme(extreme), value.clone())
            }
            ("ARRAY_AGG", _) if let [element, ..] = last_fields[..] => {
                typed(list(false), ColumnType::array(element.clone()))
            }
            ("LISTAGG", _) if let [ColumnType::Text, ColumnType::Text, ..] = last_fields[..] => {
                typed(list(true), ColumnType::Text)
            }
            ("LISTAGG", _) => {
                Err(SqlError::new("LISTAGG needs text, and is not given it by", "CAST its argument AS STRING"))
            }
            ("APPROX_PERCENTILE", _) if ty.is_number() => {
                typed(Function::Percentile { fraction: self.fraction }, ColumnType::Float64)
            }
            _ if let Some(spread) = Spread::named(name).filter(|_| ty.is_number()) => {
                typed(Function::Spread(spread), ColumnType::Float64)
            }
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
            _ if matches!(name, "SUM" | "AVG") || self.takes_doubles() => {
                Err(SqlError::new(format!("{name} needs a number, and is given {ty} by"), "CAST its argument"))
            }
            _ => {
                let is_greatest = matches!(name, "MAX" | "LAST_VALUE");
                let extreme = Extreme { is_by_time: self.is_by_time(), is_greatest, is_paired: false };
                typed(Function::Extreme(extreme), ty.clone())
            }
        }
    }
}

/// Refuses the arguments and clauses that a function does not take.
fn check_form(call: &Aggregate) -> Result<(), SqlError> {
    let name = call.function.as_str();
    let is_star = call.argument.is_none();
    let is_list = matches!(name, "ARRAY_AGG" | "LISTAGG");
    let is_fraction = |syntax: &Syntax| syntax.as_number().is_some_and(|number| (0.0..=1.0).contains(&number));
    let (message, fix) = match (name, &call.second_argument) {
        _ if is_star && (name != "COUNT" || call.is_distinct) => {
            ("only COUNT takes `*`, and not with DISTINCT:", "give it a plain argument")
        }
        _ if call.is_distinct && (!call.order.is_empty() || !(is_list || name == "COUNT")) => {
            ("only COUNT, ARRAY_AGG and LISTAGG take DISTINCT, and not with ORDER BY:", "give it a plain argument")
        }
        _ if !is_list && !call.order.is_empty() => ("only ARRAY_AGG and LISTAGG take ORDER BY:", "remove it"),
        _ if call.order.windows(2).any(|pair| pair[0].1 != pair[1].1) => {
            ("ORDER BY has both directions:", "make all its terms ascending, or all DESC")
        }
        ("MIN_BY" | "MAX_BY", None) => {
            ("the number of arguments is wrong:", "give the value, and then what to compare")
        }
        ("APPROX_PERCENTILE", second) if !second.as_ref().is_some_and(is_fraction) => {
            ("the last argument must be a number from 0 to 1:", "write APPROX_PERCENTILE(value, 0.95)")
        }
        ("MIN_BY" | "MAX_BY" | "APPROX_PERCENTILE" | "LISTAGG", _) | (_, None) => return Ok(()),
        _ => ("the number of arguments is wrong:", "give it one"),
    };
    Err(SqlError::new(message, fix))
}

impl Function {
    /// Whether it counts each value in the store, across the panes.
    pub fn counts_each_value(self) -> bool {
        matches!(self, Self::CountDistinct | Self::List(_) | Self::Percentile { .. })
    }

    pub fn is_count(self) -> bool {
        matches!(self, Self::CountRows | Self::Count | Self::CountDistinct)
    }

    pub fn argument_use(self) -> ArgumentUse {
        match self {
            Self::CountRows | Self::Count => ArgumentUse::Presence,
            Self::CountDistinct => ArgumentUse::Equality,
            Self::List(_) => ArgumentUse::Rank,
            _ => ArgumentUse::Value,
        }
    }
}
