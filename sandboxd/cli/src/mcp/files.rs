//! The tools of `tools.json` that read, edit and hand over files.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use rmcp::model::ContentBlock;
use sandboxd_client::{Guest, bytes};

use super::content::{MAX_TEXT_BYTES, image, image_type};

const MAX_FILE_BYTES: usize = 16 << 20;
const NOT_TEXT: &str = "the file is not UTF-8 text; inspect or convert it in the shell";

async fn load(guest: &Guest, path: &str) -> Result<Vec<u8>> {
    bytes(guest.read(path).await?, MAX_FILE_BYTES).await?.with_context(|| {
        format!("the file has over {} MiB; read a part of it in the shell", MAX_FILE_BYTES >> 20)
    })
}

pub async fn read_file(guest: &Guest, path: &str, start_line: usize) -> Result<ContentBlock> {
    let data = load(guest, path).await?;
    if image_type(&data).is_some() {
        return Ok(image(&data));
    }
    ensure!(!data.iter().take(MAX_TEXT_BYTES).any(|&byte| byte == 0), NOT_TEXT);
    let is_break = |byte: &u8| *byte == b'\n';
    let rest = data.splitn(start_line, is_break).nth(start_line - 1).unwrap_or_default();
    Ok(ContentBlock::text(if rest.is_empty() {
        format!("[The file has no line {start_line}.]")
    } else if rest.len() <= MAX_TEXT_BYTES {
        String::from_utf8_lossy(rest).into()
    } else if let Some(end) = rest[..MAX_TEXT_BYTES].iter().rposition(is_break) {
        let shown = String::from_utf8_lossy(&rest[..=end]);
        format!("{shown}[Cut here; go on with start_line={}.]", start_line + shown.lines().count())
    } else {
        let shown = String::from_utf8_lossy(&rest[..MAX_TEXT_BYTES]);
        format!("{shown}[Cut in the middle of a long line; read the rest in the shell.]")
    }))
}

pub async fn edit_file(
    guest: &Guest,
    path: &str,
    old: &str,
    new: &str,
    replace_all: bool,
) -> Result<String> {
    ensure!(!old.is_empty(), "old_text is empty; write_file makes a new file");
    ensure!(old != new, "old_text and new_text are the same");
    let text = String::from_utf8(load(guest, path).await?).ok().context(NOT_TEXT)?;
    // Models write LF, whatever the file has.
    let has_crlf =
        text.contains("\r\n") && text.matches("\r\n").count() == text.matches('\n').count();
    let [old, new] = [old, new].map(|it| match has_crlf {
        true => it.replace("\r\n", "\n").replace('\n', "\r\n"),
        false => it.into(),
    });
    let count = text.matches(&old).count();
    ensure!(count > 0, "old_text is not in the file; it must match exactly, with its indentation");
    ensure!(
        count == 1 || replace_all,
        "old_text is in the file {count} times; give more of what is around it, or set replace_all"
    );
    ensure!(
        text.len() + count * new.len().saturating_sub(old.len()) <= MAX_FILE_BYTES,
        "the file would have over {} MiB; edit it in the shell",
        MAX_FILE_BYTES >> 20
    );
    guest.write(path, text.replace(&old, &new)).await?;
    Ok(format!("Replaced {count} {} in {path}.", if count == 1 { "place" } else { "places" }))
}

pub async fn share_file(guest: &Guest, path: &str, minutes: u32) -> Result<String> {
    let is_folder = guest.stat(path).await?.is_folder();
    ensure!(!is_folder, "it is a folder; pack it into a file in the shell first");
    Ok(guest.download_url(path, Timestamp::now().as_second() + i64::from(minutes) * 60)?)
}
