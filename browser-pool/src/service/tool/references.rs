//! The numbers by which a model names elements. An element keeps its number for as long as its tab
//! shows the same document, and no other element gets that number meanwhile.

use std::collections::HashMap;

/// Beyond this many in a tab, the old ones are forgotten.
const MAX_ELEMENTS: usize = 50_000;
const MAX_TABS: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Element {
    /// The page, or the frame that has a process of its own.
    pub target: String,
    /// That target's document. Another document's process may use the same numbers for its nodes.
    pub document: String,
    pub node: i64,
}

/// Those of the tabs that were read last, the latest at the end.
#[derive(Default)]
pub struct References(Vec<Numbers>);

#[derive(Default)]
pub struct Numbers {
    tab: String,
    document: String,
    last: u32,
    by_element: HashMap<Element, u32>,
}

impl References {
    pub fn of(&mut self, tab: &str, document: &str) -> &mut Numbers {
        let known = self.0.iter().position(|it| it.tab == tab).map(|index| self.0.remove(index));
        let new = || Numbers { tab: tab.into(), document: document.into(), ..Numbers::default() };
        let mut numbers = known.filter(|it| it.document == document).unwrap_or_else(new);
        if numbers.by_element.len() > MAX_ELEMENTS {
            numbers.by_element.clear();
        }
        self.0.drain(..self.0.len().saturating_sub(MAX_TABS - 1));
        self.0.push(numbers);
        self.0.last_mut().expect("it was pushed")
    }

    pub fn find(&self, tab: &str, number: u32) -> Option<&Element> {
        let mut all = self.0.iter().find(|it| it.tab == tab)?.by_element.iter();
        all.find(|(_, it)| **it == number).map(|(element, _)| element)
    }
}

impl Numbers {
    pub fn number(&mut self, element: Element) -> u32 {
        *self.by_element.entry(element).or_insert_with(|| {
            self.last += 1;
            self.last
        })
    }
}
