//! Interprets single config values leniently, as people write them: `1e-4` or `"1e-4"`, and `yes` or `true`.

use serde_json::Value;

/// Reads a boolean, which may also be written as `yes` or `no`, `on` or `off`, and 1 or 0.
pub(crate) fn as_flag(value: &Value) -> Option<bool> {
    match value {
        Value::Bool(flag) => Some(*flag),
        Value::String(text) => match text.trim().to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => None,
        },
        _ => match value.as_u64() {
            Some(1) => Some(true),
            Some(0) => Some(false),
            _ => None,
        },
    }
}

/// Reads a finite number, which may be quoted.
pub(crate) fn as_number(value: &Value) -> Option<f64> {
    let number = match value {
        Value::String(text) => text.trim().parse().ok()?,
        _ => value.as_f64()?,
    };
    number.is_finite().then_some(number)
}

/// Reads an integer, which may also be written as a float, such as `1e3`.
pub(crate) fn as_integer(value: &Value) -> Option<i64> {
    /// An `f64` holds every integer below this exactly.
    const MAX_EXACT: f64 = 9e15;

    if let Some(integer) = value.as_i64() {
        return Some(integer);
    }
    let number = as_number(value)?;
    (number.fract() == 0.0 && number.abs() < MAX_EXACT).then_some(number as i64)
}

/// Reads text. A number counts as text, since a name may consist of digits.
pub(crate) fn as_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}
