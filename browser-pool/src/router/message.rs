//! CDP's messages. Each command is parsed and serialized again, so that Chromium can't read a
//! different method or id in it than we did. Values that we don't inspect stay as they were
//! written.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};

use super::check_json_limits;

const MAX_METHOD_BYTES: usize = 128;

pub type Raw = Box<RawValue>;

pub fn raw(value: impl Serialize) -> Raw {
    to_raw_value(&value).expect("it has only strings as keys")
}

#[derive(Debug, PartialEq, Serialize, thiserror::Error)]
#[error("{message}")]
pub struct CdpError {
    code: i32,
    message: String,
}

impl CdpError {
    pub fn refused(message: impl Into<String>) -> Self {
        Self { code: -32000, message: message.into() }
    }

    pub fn no_session() -> Self {
        Self { code: -32001, message: "Session with given id not found.".into() }
    }

    pub fn no_method(method: &str, why: &str) -> Self {
        Self { code: -32601, message: format!("'{method}' wasn't found: {why}") }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self { code: -32602, message: message.into() }
    }

    fn malformed(why: impl std::fmt::Display) -> Self {
        Self { code: -32700, message: format!("The message is malformed: {why:.200}") }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Params(BTreeMap<String, Raw>);

impl Params {
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, CdpError> {
        let parsed = self.0.get(name).map_or(Ok(None), |value| serde_json::from_str(value.get()));
        parsed.map_err(|error| {
            CdpError::invalid(format!("Invalid parameter {name}: {:.200}", error.to_string()))
        })
    }

    pub fn need<T: DeserializeOwned>(&self, name: &str) -> Result<T, CdpError> {
        self.get(name)?.ok_or_else(|| CdpError::invalid(format!("The parameter {name} is missing")))
    }

    pub fn is_true(&self, name: &str) -> Result<bool, CdpError> {
        Ok(self.get(name)? == Some(true))
    }

    pub fn set(&mut self, name: &str, value: impl Serialize) {
        self.0.insert(name.to_owned(), raw(value));
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|(name, value)| name.len() + value.get().len()).sum()
    }
}

/// The fields that an answer repeats from its command.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Address {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<i64>,
    #[serde(rename = "sessionId", skip_serializing_if = "Option::is_none")]
    pub session: Option<String>,
}

impl Address {
    pub fn result(&self, result: &RawValue) -> String {
        Outgoing { result: Some(result), ..self.envelope() }.text()
    }

    pub fn error(&self, error: &RawValue) -> String {
        Outgoing { error: Some(error), ..self.envelope() }.text()
    }

    pub fn cdp_error(&self, cdp_error: &CdpError) -> String {
        self.error(&raw(cdp_error))
    }

    fn envelope(&self) -> Outgoing<'_> {
        Outgoing { id: self.id, session: self.session.as_deref(), ..Outgoing::default() }
    }
}

#[derive(Debug)]
pub struct Command {
    pub address: Address,
    pub method: String,
    pub params: Params,
}

impl Command {
    /// On failure, returns the error response to send to the client.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut address = Address::default();
        let mut read = || {
            let malformed = |error: serde_json::Error| CdpError::malformed(error.to_string());
            if let Err(why) = check_json_limits(text) {
                address = serde_json::from_str(text).map_err(malformed)?;
                return Err(CdpError::malformed(why));
            }
            let fields: Params = serde_json::from_str(text).map_err(malformed)?;
            address.id = Some(fields.need("id")?);
            address.session = fields.get::<String>("sessionId")?.filter(|id| !id.is_empty());
            let method: String = fields.need("method")?;
            if method.len() > MAX_METHOD_BYTES {
                return Err(CdpError::malformed("its method is too long"));
            }
            Ok((method, fields.get("params")?.unwrap_or_default()))
        };
        match read() {
            Ok((method, params)) => Ok(Self { address, method, params }),
            Err(cdp_error) => Err(address.cdp_error(&cdp_error)),
        }
    }
}

/// An answer or an event from Chromium.
#[derive(Debug, Deserialize)]
pub struct Incoming<'a> {
    pub id: Option<i64>,
    pub method: Option<&'a str>,
    #[serde(rename = "sessionId", default)]
    pub session: &'a str,
    #[serde(borrow)]
    pub params: Option<&'a RawValue>,
    #[serde(borrow)]
    pub result: Option<&'a RawValue>,
    #[serde(borrow)]
    pub error: Option<&'a RawValue>,
}

#[derive(Default, Serialize)]
pub struct Outgoing<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub params: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<&'a RawValue>,
    #[serde(rename = "sessionId", skip_serializing_if = "Option::is_none")]
    pub session: Option<&'a str>,
}

impl Outgoing<'_> {
    pub fn text(&self) -> String {
        serde_json::to_string(self).expect("it has only strings as keys")
    }
}

pub fn nothing() -> Raw {
    raw(json!({}))
}

/// An object of one field, whose value stays as it was written.
pub fn field(name: &str, value: impl Serialize) -> Raw {
    raw(BTreeMap::from([(name, value)]))
}

pub fn parse<T: DeserializeOwned>(value: &RawValue) -> Option<T> {
    serde_json::from_str(value.get()).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::Value;

    use super::*;

    fn command(params: &str) -> Result<Command, String> {
        Command::parse(&format!(r#"{{"id":7,"method":"A.b","params":{params}}}"#))
    }

    #[test]
    fn a_repeated_or_escaped_name_reaches_chromium_once() {
        let command = command(r#"{"targetId":"mine","target\u0049d":"theirs"}"#).unwrap();
        assert_eq!(command.params.need::<String>("targetId").unwrap(), "theirs");
        assert_eq!(raw(&command.params).get(), r#"{"targetId":"theirs"}"#);
    }

    #[test]
    fn half_an_emoji_and_a_long_number_pass_unchanged() {
        let params = r#"{"a":"\ud83d \\","b":[0.30000000000000004,"1e999 [[["]}"#;
        assert_eq!(raw(&command(params).unwrap().params).get(), params);
    }

    #[test]
    fn what_chromium_could_not_parse_is_answered_by_its_id() {
        let deep = format!(r#"{{"a":{}{}}}"#, "[".repeat(100_000), "]".repeat(100_000));
        let wide = format!(r#"{{"files":[{}0]}}"#, "0,".repeat(300_000));
        for params in [&deep, &wide, r#"{"a":-1e999}"#, "[]", "3"] {
            let answer: Value = serde_json::from_str(&command(params).unwrap_err()).unwrap();
            assert!(answer["id"] == 7 && answer["error"]["message"].is_string(), "{answer}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), cases: 4000, ..Default::default()
        })]

        #[test]
        fn any_text_is_a_command_or_gets_an_error(
            text in r#"(\{"id":1,"method":"A.b","params":\{"a":)?([\[\]{}",:\\\x00é]|1e9|-|99|null){0,8}(\}\})?"#,
        ) {
            match Command::parse(&text) {
                Ok(command) => prop_assert!(!raw(&command.params).get().contains('\0')),
                Err(answer) => prop_assert!(
                    serde_json::from_str::<Value>(&answer).unwrap()["error"]["code"].is_i64()
                ),
            }
        }

        #[test]
        fn strings_never_count_against_the_limits(text in r#"([\[\]{}"\\é]|1e999){0,12}"#) {
            let params = json!({"a": text, "b": [text]}).to_string();
            prop_assert!(command(&params).is_ok());
        }
    }
}
