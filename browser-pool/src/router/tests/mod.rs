//! Two agents send whatever they like, with any id that there is, at any moment.

mod chromium;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::Value;

use self::chromium::{Chromium, owner};
use super::*;

const METHODS: &[&str] = &[
    "Browser.close",
    "Browser.crash",
    "Browser.setDownloadBehavior",
    "Runtime.evaluate",
    "Runtime.runIfWaitingForDebugger",
    "Storage.getCookies",
    "Target.attachToTarget",
    "Target.closeTarget",
    "Target.createBrowserContext",
    "Target.createTarget",
    "Target.createTarget",
    "Target.detachFromTarget",
    "Target.disposeBrowserContext",
    "Target.getBrowserContexts",
    "Target.getTargets",
    "Target.setAutoAttach",
    "Target.setAutoAttach",
    "Target.setDiscoverTargets",
];
const MAX_TABS: u32 = 3;

#[derive(Clone, Debug)]
enum Step {
    Connect(AgentId),
    Disconnect(Index),
    /// With a session, and a parameter that is an id.
    Send(Index, &'static str, Option<Index>, Option<Index>, [bool; 2]),
    Popup(Index),
    PageEvent(Index),
    HiddenPage(Index),
    /// How many commands Chromium carries out, and how many messages then arrive.
    Run(u8, u8),
}

fn step() -> impl Strategy<Value = Step> {
    let index = any::<Index>;
    let maybe = |chance| prop::option::weighted(chance, index());
    prop_oneof![
        1 => (0..2_u64).prop_map(Step::Connect),
        1 => index().prop_map(Step::Disconnect),
        12 => (index(), select(METHODS), maybe(0.3), maybe(0.5), any::<[bool; 2]>()).prop_map(|(a, b, c, d, e)| Step::Send(a, b, c, d, e)),
        1 => index().prop_map(Step::Popup),
        2 => index().prop_map(Step::PageEvent),
        1 => index().prop_map(Step::HiddenPage),
        8 => (0..8_u8, 0..16_u8).prop_map(|(commands, messages)| Step::Run(commands, messages)),
    ]
}

struct World {
    router: Router,
    chromium: Chromium,
    clients: Vec<ClientId>,
    /// By id, the client of each command that named no session and has no answer.
    unanswered: HashMap<i64, ClientId>,
    heard: String,
    hidden: Vec<String>,
    is_hiding: bool,
    last_id: i64,
}

fn pick<'a>(index: Index, ids: impl IntoIterator<Item = &'a String>) -> Option<String> {
    let ids: Vec<_> = ids.into_iter().collect();
    (!ids.is_empty()).then(|| (*index.get(&ids)).clone())
}

fn parameter_for(id: &str) -> &'static str {
    match id.split('~').next() {
        Some("context") => "browserContextId",
        Some("session") => "sessionId",
        _ => "targetId",
    }
}

fn names_a_stranger(text: &str, client: &str) -> bool {
    text.contains(if owner(client) == "0" { "~1~" } else { "~0~" })
}

impl World {
    fn new() -> Self {
        let mut world = Self {
            router: Router::new(Settings { max_tabs: MAX_TABS, ..Settings::default() }, "/files"),
            chromium: Chromium::default(),
            clients: Vec::new(),
            unanswered: HashMap::new(),
            heard: String::new(),
            hidden: Vec::new(),
            is_hiding: false,
            last_id: 0,
        };
        for agent in 0..2 {
            world.router.add_agent(agent, false);
            world.router.call_new_context(agent, Proxy { server: agent.to_string(), asked: None });
            world.settle();
            world.take(Step::Connect(agent));
        }
        world
    }

    /// `actor` is the client whose command has caused the effects.
    fn carry_out_effects(&mut self, actor: Option<&str>) {
        for effect in self.router.take_effects() {
            match effect {
                Effect::ToBrowser(text) => {
                    assert!(
                        !actor.is_some_and(|actor| names_a_stranger(&text, actor)),
                        "{actor:?} sent {text}"
                    );
                    assert!(!text.contains("Browser.close") && !text.contains("Browser.crash"));
                    self.chromium.input.push_back(text);
                }
                Effect::ToClient(client, text) => {
                    let message: Value = serde_json::from_str(&text).unwrap();
                    if let Some(id) =
                        message["id"].as_i64().filter(|_| message["sessionId"].is_null())
                    {
                        assert_eq!(self.unanswered.remove(&id).as_ref(), Some(&client), "{text}");
                    }
                    // A refusal may repeat what the client wrote.
                    if message["error"].is_null() {
                        assert!(!names_a_stranger(&text, &client), "{client} heard {text}");
                        self.heard += &text;
                    }
                }
                Effect::HangUp(client, _) => self.drop_client(&client),
                Effect::Answer(_, answer) => {
                    self.is_hiding = false;
                    self.hidden.extend(
                        answer.ok().and_then(|it| parse::<Params>(&it)?.need("targetId").ok()),
                    );
                }
                _ => {}
            }
        }
    }

    fn drop_client(&mut self, client: &str) {
        self.clients.retain(|other| other != client);
        self.unanswered.retain(|_, requester| requester != client);
        self.router.disconnect(client);
        self.router.tell(ROOT, "Target.detachFromTarget", json!({"sessionId": client}));
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Connect(agent) => {
                let [client, browser] = ["session", "browser"]
                    .map(|kind| self.chromium.new_id(kind, &agent.to_string()));
                self.chromium.sessions.insert(client.clone(), (ROOT.into(), browser.clone()));
                self.router.connect(
                    agent,
                    &client,
                    Target::parse(&raw(self.chromium.info(&browser))).unwrap(),
                    None,
                );
                self.clients.push(client);
            }
            Step::Disconnect(index) => {
                pick(index, &self.clients).iter().for_each(|client| self.drop_client(client))
            }
            Step::Send(client, method, session, id, flags) => {
                let (Some(client), ids) = (pick(client, &self.clients), &self.chromium.ids) else {
                    return;
                };
                let session = session.and_then(|index| {
                    pick(index, ids.iter().filter(|id| id.starts_with("session")))
                });
                let id = id.and_then(|index| {
                    pick(
                        index,
                        ids.iter().filter(|id| {
                            method == "Target.detachFromTarget" || !id.starts_with("session")
                        }),
                    )
                });
                self.send(&client, method, session, id, flags);
            }
            Step::Popup(index) => {
                drop(pick(index, &self.chromium.contexts).map(|it| self.chromium.open_page(&it)))
            }
            Step::PageEvent(index) => {
                if let Some(session) = pick(index, self.chromium.sessions.keys()) {
                    let target = self.chromium.sessions[&session].1.clone();
                    self.chromium.event(&session, "Page.frameNavigated", json!({"frame": target}));
                }
            }
            Step::HiddenPage(index) => {
                if let Some(context) =
                    pick(index, &self.chromium.contexts).filter(|_| !self.is_hiding)
                {
                    self.is_hiding = true;
                    self.router.call_hidden_page(&context);
                }
            }
            Step::Run(commands, messages) => {
                (0..commands).for_each(|_| self.chromium.step());
                for _ in 0..messages {
                    self.chromium
                        .output
                        .pop_front()
                        .iter()
                        .for_each(|text| self.router.handle_browser_message(text));
                }
            }
        }
        self.carry_out_effects(None);
        self.carry_out_effects(None);
    }

    fn send(
        &mut self,
        client: &str,
        method: &str,
        session: Option<String>,
        id: Option<String>,
        [on, wide]: [bool; 2],
    ) {
        let mut params = json!({
            "url": "", "flatten": true, "behavior": "default", "waitForDebuggerOnStart": true,
            "autoAttach": on || wide, "discover": on, "disposeOnDetach": on, "filter": wide.then(|| json!([{}])),
        });
        if let Some(id) = id {
            let name = parameter_for(&id);
            params[name] = id.into();
        }
        self.last_id += 1;
        if session.is_none() {
            self.unanswered.insert(self.last_id, client.into());
        }
        let text =
            json!({"id": self.last_id, "method": method, "sessionId": session, "params": params});
        let proxy = Proxy { server: owner(client).into(), asked: None };
        self.router.handle_client_command(
            client,
            Command::parse(&text.to_string()).unwrap(),
            &proxy,
        );
        self.carry_out_effects(Some(client));
    }

    fn settle(&mut self) {
        self.carry_out_effects(None);
        while !self.chromium.input.is_empty() || !self.chromium.output.is_empty() {
            self.take(Step::Run(1, 1));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), cases: 1000, ..Default::default()
    })]

    #[test]
    fn agents_stay_apart_get_their_answers_and_leave_nothing(
        steps in prop::collection::vec(step(), 0..120),
    ) {
        let mut world = World::new();
        steps.into_iter().for_each(|step| world.take(step));
        world.settle();
        prop_assert_eq!(&world.unanswered, &HashMap::new());
        prop_assert!(!world.hidden.iter().any(|page| world.heard.contains(page)));
        prop_assert!((0..2).all(|agent| world.router.tabs(agent) <= MAX_TABS as usize));
        prop_assert!(
            world.router.agents.values().all(|agent| (agent.commands, agent.bytes) == (0, 0))
        );

        // Once an agent's clients have gone, none of its pages waits, whatever the other's clients
        // do.
        for client in world.clients.clone().iter().filter(|client| owner(client) == "0") {
            world.drop_client(client);
        }
        world.settle();
        prop_assert!(
            world.chromium.waiting.keys().all(|page| owner(page) == "1"),
            "{:?}",
            world.chromium.waiting
        );

        (0..2).for_each(|agent| world.router.remove_agent(agent, ""));
        world.take(Step::Run(0, 0));
        world.settle();
        let (router, chromium) = (&world.router, &world.chromium);
        prop_assert_eq!((&chromium.contexts, &chromium.sessions), (&Vec::new(), &BTreeMap::new()));
        let sizes = [
            router.clients.len(),
            router.sessions.len(),
            router.contexts.len(),
            router.targets.len(),
            router.hidden.len(),
            router.pending.len(),
        ];
        prop_assert_eq!(sizes, [0; 6]);
    }
}

#[rustfmt::skip]
const WORDS: &[&str] = &[
    "\"", "\\", "{", "}", "[", ",", ":", "null", "true", "-1", "1e999", "\\u0049", "~0~", "~1~",
    "\"sessionId\":\"\",", "\"method\":\"Browser.close\",", "\"params\":{},",
];

proptest! {
    #![proptest_config(sandboxd_fuzz::config(500))]

    /// The other agent has a page, and the command names it before it is damaged.
    #[test]
    fn fuzz_no_command_however_it_is_written_reaches_anothers_page(
        damage in sandboxd_fuzz::damage(WORDS),
        method in select(METHODS),
        stranger: Index,
    ) {
        let mut world = World::new();
        let [ours, theirs] = [0, 1].map(|agent| world.clients[agent].clone());
        world.send(&theirs, "Target.setAutoAttach", None, None, [true; 2]);
        world.send(&theirs, "Target.createTarget", None, None, [false; 2]);
        world.settle();
        let id = pick(stranger, world.chromium.ids.iter().filter(|id| owner(id) == "1")).unwrap();
        let name = parameter_for(&id);
        // No other method reads a session from its parameters.
        let method = if name == "sessionId" { "Target.detachFromTarget" } else { method };
        let params = json!({name: id, "url": "", "flatten": true});
        let text = json!({"id": 1, "method": method, "params": params}).to_string();
        let Ok(command) = Command::parse(&damage.to_text(&text)) else {
            return Ok(());
        };
        let proxy = Proxy { server: "0".into(), asked: None };
        world.router.handle_client_command(&ours, command, &proxy);
        for effect in world.router.take_effects() {
            if let Effect::ToBrowser(text) = effect {
                let sent: Value = serde_json::from_str(&text).unwrap();
                prop_assert!(sent["params"][name] != id && sent["sessionId"] != id, "{text}");
                prop_assert!(sent["method"] != "Browser.close" && sent["method"] != "Browser.crash");
            }
        }
    }

    /// A page can steer parts of what Chromium says.
    #[test]
    fn fuzz_nothing_that_chromium_says_stops_the_router(
        damage in sandboxd_fuzz::damage(WORDS),
        steps in prop::collection::vec(step(), 1..20),
        victim: Index,
    ) {
        let mut world = World::new();
        steps.into_iter().for_each(|step| world.take(step));
        world.take(Step::Popup(victim));
        let mut said = Vec::from(std::mem::take(&mut world.chromium.output));
        let victim = victim.get_mut(&mut said);
        *victim = damage.to_text(victim);
        said.iter().for_each(|text| world.router.handle_browser_message(text));
        (0..2).for_each(|agent| world.router.remove_agent(agent, ""));
        prop_assert!(world.router.agents.is_empty());
    }
}
