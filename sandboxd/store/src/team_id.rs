//! What identifies a team, unlike its name, also after its removal.

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::sql::{Bind, Column, Row, Value};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TeamId(String);

impl From<String> for TeamId {
    fn from(id: String) -> Self {
        Self(id)
    }
}

impl TeamId {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Bind for TeamId {
    fn value(&self) -> Value {
        self.0.value()
    }
}

impl Column for TeamId {
    fn read(row: &Row, name: &str) -> Result<Option<Self>> {
        Ok(row.optional(name)?.map(Self))
    }
}
