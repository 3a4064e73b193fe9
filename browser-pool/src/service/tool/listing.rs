//! Turns a tab's accessibility tree into lines of text. Chromium's tree includes the shadow DOM, and
//! each frame has a tree of its own.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::json;

use super::client::{Client, Text};
use super::references::{Element, Numbers, References};
use crate::router::Params;

const PART_BYTES: usize = 10_000;
/// For the trees of all frames together. The service keeps those of nested ones at once.
const MAX_TREE_BYTES: usize = 48 << 20;
const TOO_LARGE: &str = "it is too large";
const MAX_FRAMES: usize = 32;
const MAX_ELEMENTS: usize = 20_000;
#[rustfmt::skip]
const CONTROLS: &[&str] = &[
    "button", "checkbox", "ColorWell", "combobox", "Date", "DateTime", "DisclosureTriangle",
    "InputTime", "link", "menuitem", "menuitemcheckbox", "menuitemradio", "option", "radio",
    "searchbox", "slider", "spinbutton", "switch", "tab", "textbox",
];
/// These don't begin a line.
#[rustfmt::skip]
const INLINE: &[&str] = &[
    "Abbr", "code", "deletion", "emphasis", "insertion", "mark", "none", "strong", "subscript",
    "superscript", "time",
];
const CELLS: &[&str] = &["cell", "columnheader", "gridcell", "LayoutTableCell", "rowheader"];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Node {
    node_id: String,
    parent_id: Option<String>,
    child_ids: Vec<String>,
    ignored: bool,
    role: Value,
    name: Value,
    value: Value,
    properties: Vec<Property>,
    #[serde(rename = "backendDOMNodeId")]
    dom_node: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Value {
    value: Text,
}

#[derive(Deserialize)]
struct Property {
    name: String,
    value: Value,
}

impl Node {
    fn role(&self) -> &str {
        if self.ignored { "none" } else { &self.role.value.0 }
    }

    fn property(&self, name: &str) -> &str {
        self.properties.iter().find(|it| it.name == name).map_or("", |it| &it.value.value.0)
    }
}

struct Lister<'a, 'b> {
    client: &'a mut Client<'b>,
    numbers: &'a mut Numbers,
    lines: Vec<String>,
    /// The line that is being put together.
    line: String,
    frames: usize,
    elements: usize,
    bytes_left: usize,
}

enum Step<'a> {
    Enter(&'a Node),
    EndLine,
}

pub async fn list(
    client: &mut Client<'_>,
    references: &mut References,
    tab: &str,
) -> Result<Vec<String>> {
    let session = client.attach(tab).await?;
    let numbers = references.of(tab, &client.document(&session).await?);
    let mut lister = Lister {
        client,
        numbers,
        lines: Vec::new(),
        line: String::new(),
        frames: 0,
        elements: 0,
        bytes_left: MAX_TREE_BYTES,
    };
    lister.add_frame(tab, tab).await?;
    lister.end_line();
    Ok(lister.lines)
}

impl Lister<'_, '_> {
    async fn add_frame(&mut self, target: &str, frame: &str) -> Result<()> {
        let session = self.client.attach(target).await?;
        let document = self.client.document(&session).await?;
        let tree =
            self.client.call(&session, "Accessibility.getFullAXTree", json!({"frameId": frame}));
        let tree = tree.await.and_then(|tree| {
            self.bytes_left = self.bytes_left.checked_sub(tree.bytes()).context(TOO_LARGE)?;
            Ok(tree)
        });
        let nodes: Vec<Node> = match tree {
            Err(error) if frame == target && is_too_large(&error) => {
                return self.add_plain_text(&session).await;
            }
            tree => tree?.need("nodes")?,
        };
        let Some(root) = nodes.iter().find(|node| node.parent_id.is_none()) else { return Ok(()) };
        let clickable = self.clickable(&session, root).await.unwrap_or_default();
        let by_id: HashMap<_, _> = nodes.iter().map(|node| (&node.node_id, node)).collect();
        let children = |node: &Node| {
            Vec::from_iter(node.child_ids.iter().filter_map(|id| by_id.get(id).copied()))
        };
        let (mut steps, mut visited) = (vec![Step::Enter(root)], HashSet::new());
        while let Some(step) = steps.pop() {
            let Step::Enter(node) = step else {
                self.end_line();
                continue;
            };
            let (role, name) = (node.role(), &node.name.value.0);
            let is_control = CONTROLS.contains(&role);
            let is_usable = is_control
                || (node.property("editable") == "richtext"
                    && node.property("focusable") == "true")
                || (!std::ptr::eq(node, root)
                    && !node.ignored
                    && node.dom_node.is_some_and(|it| clickable.contains(&it)));
            let mut inside = children(node);
            match (role, node.dom_node) {
                _ if !visited.insert(&node.node_id) => continue,
                ("StaticText" | "ListMarker", _) => {
                    self.line += name;
                    continue;
                }
                ("Iframe" | "IframePresentational", Some(owner)) => {
                    self.add_child_frame(target, owner, name).await;
                    continue;
                }
                (_, Some(dom_node)) if is_usable && self.elements < MAX_ELEMENTS => {
                    let element = Element {
                        target: target.into(),
                        document: document.clone(),
                        node: dom_node,
                    };
                    let number = self.numbers.number(element);
                    let popup = inside.iter().find(|it| it.role() == "MenuListPopup");
                    let options = popup.map(|popup| options(popup, &children)).unwrap_or_default();
                    self.add_line(format!("[{number}] {}", describe(node, &options)));
                    self.elements += 1;
                    // A control's name is its text, unless it holds a whole card or the like.
                    if is_control && name.len() <= 100 && (!name.is_empty() || role != "link") {
                        inside.clear();
                    }
                }
                ("image", _) if !name.is_empty() => {
                    self.line += &format!(" [image: {}] ", short(name, 100))
                }
                ("heading", _) => {
                    self.end_line();
                    self.line += &"#".repeat(node.property("level").parse().unwrap_or(1).min(6));
                    self.line += " ";
                    steps.push(Step::EndLine);
                }
                _ if CELLS.contains(&role) && !self.line.is_empty() => self.line += " | ",
                _ if INLINE.contains(&role) || CELLS.contains(&role) => {}
                _ => {
                    self.end_line();
                    steps.push(Step::EndLine);
                }
            }
            steps.extend(inside.into_iter().rev().map(Step::Enter));
        }
        Ok(())
    }

    async fn add_plain_text(&mut self, session: &str) -> Result<()> {
        self.frames = MAX_FRAMES;
        let text = self.client.evaluate(session, "document.body.innerText.slice(0, 1e6)").await?;
        self.add_line("[The page is too large to list its links and controls.]".into());
        self.add_line(text.need::<Value>("result")?.value.0);
        Ok(())
    }

    /// A frame that can't be read, as while it loads, is named and left out.
    async fn add_child_frame(&mut self, target: &str, owner: i64, name: &str) {
        self.add_line(format!("<frame {:?}>", short(name, 50)).replace(" \"\"", ""));
        self.frames += 1;
        let add = async {
            anyhow::ensure!(self.frames <= MAX_FRAMES, "the page has too many frames");
            let (session, node) =
                (self.client.attach(target).await?, json!({"backendNodeId": owner}));
            let node: Params =
                self.client.call(&session, "DOM.describeNode", node).await?.need("node")?;
            let frame: String = node.need("frameId")?;
            let target = if self.client.is_target(&frame) { &frame } else { target };
            Box::pin(self.add_frame(target, &frame)).await
        };
        if let Err(error) = add.await {
            self.add_line(format!("[It was not read: {error}]"));
        }
        self.add_line("</frame>".into());
    }

    /// The nodes that listen for clicks, whatever their role.
    async fn clickable(&mut self, session: &str, root: &Node) -> Result<HashSet<i64>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Listener {
            r#type: Text,
            backend_node_id: Option<i64>,
        }
        let resolve =
            self.client.call(session, "DOM.resolveNode", json!({"backendNodeId": root.dom_node}));
        let object: String = resolve.await?.need::<Params>("object")?.need("objectId")?;
        let params = json!({"objectId": object, "depth": -1, "pierce": true});
        let found = self.client.call(session, "DOMDebugger.getEventListeners", params).await?;
        let clicks = found
            .need::<Vec<Listener>>("listeners")?
            .into_iter()
            .filter(|it| it.r#type.0 == "click");
        Ok(clicks.filter_map(|it| it.backend_node_id).collect())
    }

    fn add_line(&mut self, line: String) {
        self.end_line();
        self.lines.push(line);
    }

    fn end_line(&mut self) {
        let line = std::mem::take(&mut self.line);
        self.lines.extend(Some(line.trim().to_owned()).filter(|it| !it.is_empty()));
    }
}

/// For our own limit, or for the router's on one message.
fn is_too_large(error: &anyhow::Error) -> bool {
    let why = error.to_string();
    why == TOO_LARGE || why.contains("max_message_mib")
}

fn options<'a>(popup: &'a Node, children: &impl Fn(&Node) -> Vec<&'a Node>) -> Vec<&'a str> {
    // An option may be in a group.
    let all = children(popup).into_iter().flat_map(|it| [vec![it], children(it)].concat());
    all.filter(|it| it.role() == "option").map(|it| &*it.name.value.0).collect()
}

fn describe(node: &Node, options: &[&str]) -> String {
    let role = match node.role() {
        _ if node.property("editable") == "richtext" => "textbox".into(),
        role if CONTROLS.contains(&role) => role.to_lowercase(),
        _ => "clickable".into(),
    };
    let mut words = vec![role, format!("\"{}\"", short(&node.name.value.0, 100))];
    words.extend([short(&node.value.value.0, 100), short(node.property("url"), 100)]);
    if !options.is_empty() {
        words.push(format!("of {}", short(&options.join(", "), 500)));
    }
    let states = [
        ("checked", "checked", "unchecked"),
        ("pressed", "pressed", ""),
        ("selected", "selected", ""),
        ("expanded", "expanded", ""),
        ("disabled", "disabled", ""),
    ];
    words.extend(states.map(|(name, yes, no)| match node.property(name) {
        "true" => yes.into(),
        "false" => no.into(),
        _ => String::new(),
    }));
    words.retain(|word| !word.is_empty());
    words.join(" ")
}

/// At most so many bytes of it, on one line.
pub fn short(text: &str, bytes: usize) -> String {
    let line = text.split_whitespace().take(bytes).collect::<Vec<_>>().join(" ");
    line[..line.floor_char_boundary(bytes)].into()
}

/// The lines of one part, which counts from 1, and a note if there are several.
pub fn part(lines: &[String], number: u32) -> Vec<String> {
    let (all, mut parts) = (lines.join("\n"), Vec::new());
    let mut rest = all.as_str();
    while rest.len() > PART_BYTES {
        let most = rest.floor_char_boundary(PART_BYTES);
        let end = rest[..most].rfind('\n').filter(|&end| end > PART_BYTES / 2).unwrap_or(most);
        parts.push(&rest[..end]);
        rest = rest[end..].trim_start_matches('\n');
    }
    parts.push(rest);
    let text = parts.get((number.max(1) - 1) as usize).filter(|it| !it.is_empty());
    let note = (parts.len() > 1 || number > 1)
        .then(|| format!("[This is part {number} of {}; `read` takes `part`.]", parts.len()));
    text.map(|it| (*it).to_owned()).into_iter().chain(note).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 32, ..Default::default() })]

        #[test]
        fn the_parts_are_small_and_lose_nothing(lengths in prop::collection::vec(1..6000_usize, 1..8)) {
            let lines: Vec<_> = lengths.iter().map(|&length| "a€".repeat(length)).collect();
            let parts = (1..40).map(|number| part(&lines, number).remove(0));
            let parts: Vec<_> = parts.filter(|it| !it.starts_with('[')).collect();
            prop_assert!(parts.iter().all(|it| it.len() <= PART_BYTES));
            prop_assert_eq!(parts.concat().replace('\n', ""), lines.concat());
        }
    }
}
