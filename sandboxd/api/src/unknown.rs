//! The fields of a request that sandboxd doesn't know.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// E2B's clients send many such fields unasked, with values that ask for nothing. The server
/// accepts those and refuses any other, so that no option is ever ignored.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct UnknownFields(BTreeMap<String, Value>);

impl UnknownFields {
    /// The name of the first one whose value asks for something.
    pub fn first_in_use(&self) -> Option<&str> {
        self.0.iter().find(|(_, value)| asks_for_something(value)).map(|(name, _)| name.as_str())
    }
}

fn asks_for_something(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => {
            fields.values().any(|field| field.is_object() || asks_for_something(field))
        }
        Value::Bool(true) | Value::Number(_) | Value::String(_) => true,
    }
}
