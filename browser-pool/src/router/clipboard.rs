//! Chromium has one clipboard for all its contexts, so in a shared browser nothing may read it.

use serde::Deserialize;

use super::{CdpError, Params};

const CONTROL_OR_META: u8 = 2 | 4;
const SHIFT: u8 = 8;
const INSERT: u8 = 45;

#[derive(Deserialize)]
struct Permission {
    name: String,
    #[serde(rename = "allowWithoutSanitization", default)]
    is_unsanitized: bool,
}

pub fn check(method: &str, params: &Params) -> Result<(), CdpError> {
    let texts = |name| params.get::<Vec<String>>(name).map(Option::unwrap_or_default);
    let reads = match method {
        "Browser.grantPermissions" => {
            texts("permissions")?.iter().any(|name| name == "clipboardReadWrite")
        }
        "Browser.setPermission" => {
            // Chromium uses one permission for both reading and unsanitized writing.
            let Permission { name, is_unsanitized } = params.need("permission")?;
            (name == "clipboard-read" || is_unsanitized)
                && params.need::<String>("setting")? == "granted"
        }
        "Input.dispatchKeyEvent" => {
            let byte = |name| params.get::<u8>(name).map(Option::unwrap_or_default);
            let (key, held) = (byte("windowsVirtualKeyCode")?, byte("modifiers")?);
            let is_shortcut = (key == b'V' && held & CONTROL_OR_META != 0)
                || (key == INSERT && held & SHIFT != 0);
            // The key may be a lone surrogate, which doesn't parse as a string and can't name a
            // command.
            let names =
                [texts("commands")?, Vec::from_iter(params.get("key").ok().flatten())].concat();
            let is_named = names.iter().any(|name| name.to_ascii_lowercase().starts_with("paste"));
            (is_shortcut || is_named) && params.need::<String>("type")? != "keyUp"
        }
        _ => false,
    };
    match reads {
        true => Err(CdpError::refused(
            "A shared browser has one clipboard for all, so it can't be read or pasted; a \
             dedicated one's can",
        )),
        false => Ok(()),
    }
}
