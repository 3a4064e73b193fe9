//! A Chromium has one clipboard, whatever its contexts. So in a shared one, nothing may read it.

use serde::Deserialize;

use super::{Fault, Params};

const CONTROL_OR_META: u8 = 2 | 4;
const SHIFT: u8 = 8;
const INSERT: u8 = 45;

#[derive(Deserialize)]
struct Permission {
    name: String,
    #[serde(rename = "allowWithoutSanitization", default)]
    is_unsanitized: bool,
}

pub fn check(method: &str, params: &Params) -> Result<(), Fault> {
    let texts = |name| params.get::<Vec<String>>(name).map(Option::unwrap_or_default);
    let reads = match method {
        "Browser.grantPermissions" => {
            texts("permissions")?.iter().any(|name| name == "clipboardReadWrite")
        }
        "Browser.setPermission" => {
            // Chromium has one permission for reading and for that way of writing.
            let Permission { name, is_unsanitized } = params.need("permission")?;
            (name == "clipboard-read" || is_unsanitized)
                && params.need::<String>("setting")? == "granted"
        }
        "Input.dispatchKeyEvent" => {
            let byte = |name| params.get::<u8>(name).map(Option::unwrap_or_default);
            let (key, held) = (byte("windowsVirtualKeyCode")?, byte("modifiers")?);
            let is_shortcut = (key == b'V' && held & CONTROL_OR_META != 0)
                || (key == INSERT && held & SHIFT != 0);
            // A key's name may be half an emoji, which is no name of a command.
            let names =
                [texts("commands")?, Vec::from_iter(params.get("key").ok().flatten())].concat();
            let is_named = names.iter().any(|name| name.to_ascii_lowercase().starts_with("paste"));
            (is_shortcut || is_named) && params.need::<String>("type")? != "keyUp"
        }
        _ => false,
    };
    match reads {
        true => Err(Fault::refused(
            "A shared browser has one clipboard for all, so it can't be read or pasted; a \
             dedicated one's can",
        )),
        false => Ok(()),
    }
}
