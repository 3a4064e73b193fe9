//! One statement and one row, for SQLite and PostgreSQL alike. Both have only three types here:
//! `BIGINT`, `TEXT` and `BOOLEAN`.

use std::borrow::Cow;
use std::fmt::Write;

use anyhow::Context;
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::Row as _;
use sqlx::postgres::PgRow;
use sqlx::sqlite::SqliteRow;

use crate::error::Result;

/// PostgreSQL's own time, in microseconds.
pub(crate) const NOW: &str = "(extract(epoch FROM clock_timestamp()) * 1000000)::BIGINT";

/// A statement, and the values of its `$1`, `$2` and so on.
macro_rules! sql {
    ($text:expr $(, $value:expr)* $(,)?) => {
        $crate::sql::Sql {
            text: $text.into(),
            values: vec![$($crate::sql::Bind::value(&$value)),*],
        }
    };
}
pub(crate) use sql;

#[derive(Clone, Debug)]
pub struct Sql {
    pub text: Cow<'static, str>,
    pub(crate) values: Vec<Value>,
}

impl Sql {
    /// Appends text, and then a value.
    pub(crate) fn push(&mut self, text: &str, value: impl Bind) -> &mut Self {
        self.values.push(value.value());
        let _ = write!(self.text.to_mut(), "{text}${}", self.values.len());
        self
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Value {
    Int(Option<i64>),
    Text(Option<String>),
    Bool(Option<bool>),
}

/// A column of JSON text.
#[derive(Debug)]
pub(crate) struct Json<T>(pub T);

pub(crate) trait Bind {
    const NULL: Value = Value::Text(None);
    fn value(&self) -> Value;
}

pub(crate) trait Column: Sized {
    fn read(row: &Row, name: &str) -> Result<Option<Self>>;
}

#[expect(missing_debug_implementations, reason = "SqliteRow has none")]
pub enum Row {
    Sqlite(SqliteRow),
    Postgres(PgRow),
}

impl Row {
    pub(crate) fn get<T: Column>(&self, name: &str) -> Result<T> {
        Ok(self.optional(name)?.with_context(|| format!("the column {name} is NULL"))?)
    }

    pub(crate) fn optional<T: Column>(&self, name: &str) -> Result<Option<T>> {
        T::read(self, name)
    }

    pub(crate) fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.get(name).map(|Json(value)| value)
    }
}

macro_rules! native {
    ($($type:ty => $variant:ident),*) => {$(
        impl Bind for $type {
            const NULL: Value = Value::$variant(None);
            fn value(&self) -> Value {
                Value::$variant(Some(self.clone()))
            }
        }

        impl Column for $type {
            fn read(row: &Row, name: &str) -> Result<Option<Self>> {
                Ok(match row {
                    Row::Sqlite(row) => row.try_get(name)?,
                    Row::Postgres(row) => row.try_get(name)?,
                })
            }
        }
    )*};
}
native!(i64 => Int, String => Text, bool => Bool);

macro_rules! unsigned {
    ($($type:ty),*) => {$(
        impl Bind for $type {
            const NULL: Value = i64::NULL;
            fn value(&self) -> Value {
                i64::try_from(u64::from(*self)).unwrap_or(i64::MAX).value()
            }
        }

        impl Column for $type {
            fn read(row: &Row, name: &str) -> Result<Option<Self>> {
                let number = i64::read(row, name)?.map(Self::try_from).transpose();
                Ok(number.with_context(|| format!("reading the column {name}"))?)
            }
        }
    )*};
}
unsigned!(u8, u32, u64);

impl Bind for str {
    fn value(&self) -> Value {
        Value::Text(Some(self.into()))
    }
}

impl Bind for Timestamp {
    const NULL: Value = i64::NULL;
    fn value(&self) -> Value {
        self.as_microsecond().value()
    }
}

impl Column for Timestamp {
    fn read(row: &Row, name: &str) -> Result<Option<Self>> {
        let time = i64::read(row, name)?.map(Self::from_microsecond).transpose();
        Ok(time.with_context(|| format!("reading the column {name}"))?)
    }
}

impl Bind for std::time::Duration {
    const NULL: Value = i64::NULL;
    fn value(&self) -> Value {
        i64::try_from(self.as_micros()).unwrap_or(i64::MAX).value()
    }
}

impl<T: Serialize> Bind for Json<T> {
    fn value(&self) -> Value {
        Value::Text(Some(serde_json::to_string(&self.0).expect("its keys are strings")))
    }
}

impl<T: DeserializeOwned> Column for Json<T> {
    fn read(row: &Row, name: &str) -> Result<Option<Self>> {
        Ok(String::read(row, name)?.map(|text| serde_json::from_str(&text)).transpose()?.map(Json))
    }
}

impl<T: Bind + ?Sized> Bind for &T {
    const NULL: Value = T::NULL;
    fn value(&self) -> Value {
        T::value(self)
    }
}

impl<T: Bind> Bind for Option<T> {
    fn value(&self) -> Value {
        self.as_ref().map_or(T::NULL, T::value)
    }
}
