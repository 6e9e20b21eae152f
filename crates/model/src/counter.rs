//! Counter arithmetic. It is decimal, because sums of floats depend on their order and nodes add in different orders.
//! NULL, and anything else that is not a number, counts as 0.

use bigdecimal::{BigDecimal, ToPrimitive};

use crate::Value;

pub fn add(a: &Value, b: &Value) -> Value {
    let whole = a.as_int().zip(b.as_int()).and_then(|(a, b)| a.checked_add(b));
    whole.map_or_else(|| from_decimal(&(number(a) + number(b))), Value::Int)
}

pub fn subtract(a: &Value, b: &Value) -> Value {
    let whole = a.as_int().zip(b.as_int()).and_then(|(a, b)| a.checked_sub(b));
    whole.map_or_else(|| from_decimal(&(number(a) - number(b))), Value::Int)
}

/// Adds `difference`. Where that gives the author's own `result`, the result is taken as the author had it, with its
/// last bit, its storage class or its NULL.
pub fn advance(current: &Value, difference: &Value, result: Option<&Value>) -> Value {
    let sum = add(current, difference);
    result.filter(|result| **result == sum || number(result) == number(&sum)).cloned().unwrap_or(sum)
}

fn number(value: &Value) -> BigDecimal {
    value.to_decimal().unwrap_or_default()
}

fn from_decimal(number: &BigDecimal) -> Value {
    match number.to_i64() {
        Some(whole) if number.is_integer() => Value::Int(whole),
        _ => Value::Decimal(number.normalized().to_plain_string().into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn float_noise_does_not_reach_a_sum() {
        let difference = subtract(&Value::Real(0.1 + 0.2), &Value::Real(0.1));
        assert_eq!(difference, Value::Decimal("0.2".into()));
        assert_eq!(add(&Value::Real(0.7), &difference), Value::Decimal("0.9".into()));
    }

    #[test]
    fn the_authors_result_is_kept_only_where_the_sum_agrees() {
        assert_eq!(advance(&Value::Int(5), &Value::Int(-5), Some(&Value::Null)), Value::Null);
        assert_eq!(advance(&Value::Int(6), &Value::Int(-5), Some(&Value::Null)), Value::Int(1));
    }

    #[test]
    fn sums_do_not_overflow() {
        assert_eq!(add(&Value::Int(i64::MAX), &Value::Int(1)), Value::Decimal("9223372036854775808".into()));
    }
}
