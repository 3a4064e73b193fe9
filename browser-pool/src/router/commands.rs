//! Checks each client command, and forwards, rewrites or answers it.

use serde_json::json;

use super::allowlist::{self, Kind, check_page_url, check_web_url};
use super::answers::{Call, FollowUp, Requester};
use super::message::{Raw, field, nothing, raw};
use super::sessions::{AutoAttach, MAX_BROWSER_SESSIONS, MAX_SESSIONS};
use super::target::Filter;
use super::{CdpError, Command, Effect, MAX_CONTEXTS, Params, Proxy, ROOT, Router, Saving, keys};
use crate::settings::mib;

/// The limit on each agent's unanswered commands.
const MAX_UNANSWERED: usize = 2048;
const MAX_FILTER_BYTES: usize = 4096;
const MAX_PATH_BYTES: usize = 4096;

/// The answer for the client, or `None` if it will come from Chromium.
type Outcome = Result<Option<Raw>, CdpError>;

impl Router {
    /// Handles a client's command. File paths in it must already have been replaced by the
    /// service's copies. `proxy` is used if the command creates a context.
    pub fn handle_client_command(&mut self, client: &str, command: Command, proxy: &Proxy) {
        let Some(known) = self.clients.get(client) else {
            return;
        };
        let Command { address, method, params } = command;
        let session = address.session.clone().unwrap_or_else(|| known.root.clone());
        let call = Call {
            client: client.to_owned(),
            agent: known.agent,
            address: address.clone(),
            bytes: params.bytes(),
        };
        let answer = match self.execute(call, &session, &method, params, proxy) {
            Ok(None) => return,
            Ok(Some(result)) => address.result(&result),
            Err(cdp_error) => address.cdp_error(&cdp_error),
        };
        self.effects.push(Effect::ToClient(client.to_owned(), answer));
    }

    fn execute(
        &mut self,
        call: Call,
        session: &str,
        method: &str,
        mut params: Params,
        proxy: &Proxy,
    ) -> Outcome {
        let on = self
            .sessions
            .get(session)
            .filter(|it| it.client == call.client)
            .ok_or_else(CdpError::no_session)?;
        let target = on.target.clone();
        let kind = allowlist::kind(method)
            .ok_or_else(|| CdpError::no_method(method, "a shared browser does not offer it"))?;
        if kind == Kind::Page && target.is_none() {
            return Err(CdpError::no_method(
                method,
                "a shared browser offers it only on a page's session",
            ));
        }
        self.check_room(&call)?;
        self.check_ids(&call, kind, &params)?;
        if !self.agents[&call.agent].is_alone {
            super::clipboard::check(method, &params)?;
        }
        let default = &self.agents[&call.agent].default_context;
        let context = params.get::<String>("browserContextId")?;
        let context =
            context.unwrap_or_else(|| target.as_ref().map_or(default, |it| &it.context).clone());

        let (mut via, mut follow_up) = (session.to_owned(), FollowUp::Relay);
        match kind {
            Kind::Plain => {}
            Kind::Page => self.check_page_command(session, method, &mut params)?,
            Kind::InContext => {
                params.set("browserContextId", context);
                via = call.client.clone();
            }
            Kind::Attach | Kind::AttachToBrowser => self.check_attach(&call, kind, &params)?,
            Kind::Detach => via = self.find_to_detach(&call, session, &mut params)?,
            Kind::AutoAttach => {
                if params.is_true("autoAttach")? {
                    check_flat(&params)?;
                }
                if target.is_none() {
                    return self.auto_attach(call, session, &params);
                }
            }
            Kind::Discover => return self.discover(&call, session, &params),
            Kind::Targets => {
                let asked = filter(&params)?.or_else(|| self.sessions[session].discover.clone());
                params.set("filter", json!([{}]));
                (via, follow_up) =
                    (call.client.clone(), FollowUp::KeepOwnTargets(asked.unwrap_or_default()));
            }
            Kind::Window => {
                // Chromium crashes if the named target has just closed. Asking on a session
                // attached to the target avoids that.
                let asked: Option<String> = params.get("targetId")?.or(target.map(|it| it.id));
                let asked =
                    asked.ok_or_else(|| CdpError::invalid("The parameter targetId is missing"))?;
                let on_it =
                    keys(&self.sessions, |it| it.client == call.client && it.is_on(&asked)).pop();
                params.remove("targetId");
                via = on_it.ok_or_else(|| {
                    CdpError::refused(
                        "A shared browser tells this only of a target that is attached",
                    )
                })?;
                follow_up = FollowUp::AddWindow(asked);
            }
            Kind::NewTarget => {
                self.check_new_target(&call, &mut params)?;
                let asked = params.get::<String>("browserContextId")?;
                params.set(
                    "browserContextId",
                    asked.as_ref().unwrap_or(&self.agents[&call.agent].default_context),
                );
                (via, follow_up) = (ROOT.to_owned(), FollowUp::AwaitAttaching);
            }
            Kind::NewContext => return self.create_context(call, &params, proxy),
            Kind::DisposeContext => {
                if params.need::<String>("browserContextId")? == *default {
                    return Err(CdpError::refused("The default context can't be disposed of"));
                }
                self.dispose(&context, Requester::Client(call));
                return Ok(None);
            }
            Kind::Contexts => {
                let mut ids = keys(&self.contexts, |it| it.agent == call.agent && !it.is_disposed);
                ids.retain(|id| id != default);
                return Ok(Some(raw(
                    json!({"browserContextIds": ids, "defaultBrowserContextId": default}),
                )));
            }
            Kind::Downloads => return self.set_downloads(call, session, &context, &params),
            Kind::IgnoreCertificates if target.is_some() => {}
            Kind::IgnoreCertificates => {
                return self.ignore_certificates(&call, params.need("ignore")?);
            }
            Kind::Close => {
                self.effects
                    .push(Effect::ToClient(call.client.clone(), call.address.result(&nothing())));
                self.hang_up(&call.client, "Browser.close was called");
                return Ok(None);
            }
        }
        self.send(&via, method, params, Requester::Client(call), follow_up);
        Ok(None)
    }

    fn check_room(&self, call: &Call) -> Result<(), CdpError> {
        let (agent, max_mib) = (&self.agents[&call.agent], self.settings.max_queued_mib);
        if agent.commands >= MAX_UNANSWERED {
            return Err(CdpError::refused(format!(
                "This sandbox has {MAX_UNANSWERED} unanswered commands, which is the limit"
            )));
        }
        if agent.bytes + call.bytes > mib(max_mib) {
            return Err(CdpError::refused(format!(
                "This sandbox's unanswered commands would be over {max_mib} MiB \
                 (browser.max_queued_mib)"
            )));
        }
        Ok(())
    }

    /// Checks that the ids in `params` belong to the caller. This runs for every method, so that an
    /// id parameter that Chromium adds to one is checked too.
    fn check_ids(&self, call: &Call, kind: Kind, params: &Params) -> Result<(), CdpError> {
        if let Some(id) = params.get::<String>("targetId")? {
            let is_browser = id == self.clients[&call.client].browser.id
                && matches!(kind, Kind::Attach | Kind::Plain);
            if !is_browser && !self.owns_target(call.agent, &id) {
                return Err(CdpError::invalid("No target with given id found"));
            }
        }
        if let Some(id) = params.get::<String>("browserContextId")?
            && self.contexts.get(&id).is_none_or(|it| it.agent != call.agent || it.is_disposed)
        {
            return Err(CdpError::refused(format!(
                "Failed to find browser context with id {id:.64}"
            )));
        }
        if let Some(id) = params.get("windowId")?
            && !self.agents[&call.agent].windows.contains_key(&id)
        {
            return Err(CdpError::refused("Browser window not found"));
        }
        Ok(())
    }

    fn check_page_command(
        &mut self,
        session: &str,
        method: &str,
        params: &mut Params,
    ) -> Result<(), CdpError> {
        let check = match method {
            "Page.navigate" => check_page_url,
            "Fetch.continueRequest" | "Network.loadNetworkResource" => check_web_url,
            "Runtime.runIfWaitingForDebugger" => {
                self.sessions.get_mut(session).expect("it was checked").is_waiting = false;
                return Ok(());
            }
            _ => return Ok(()),
        };
        if let Some(url) = params.get::<String>("url")? {
            params.set("url", check(&url)?.as_str());
        }
        Ok(())
    }

    fn check_attach(&self, call: &Call, kind: Kind, params: &Params) -> Result<(), CdpError> {
        if kind == Kind::Attach {
            check_flat(params)?;
        }
        if !self.has_room_for_session(call.agent, kind == Kind::AttachToBrowser) {
            return Err(CdpError::refused(format!(
                "This sandbox has {MAX_SESSIONS} sessions, or {MAX_BROWSER_SESSIONS} on the \
                 browser, which is the limit"
            )));
        }
        Ok(())
    }

    /// Finds the session to detach, and returns its parent, on which the command must be sent.
    fn find_to_detach(
        &mut self,
        call: &Call,
        requester: &str,
        params: &mut Params,
    ) -> Result<String, CdpError> {
        let (session, target) =
            (params.get::<String>("sessionId")?, params.get::<String>("targetId")?);
        let found = self.sessions.iter().find(|(id, it)| {
            let is_named = session
                .as_ref()
                .map_or(target.as_ref().is_some_and(|id| it.is_on(id)), |session| session == *id);
            is_named && it.client == call.client && it.announcer == requester
        });
        let (id, found) = found.ok_or_else(|| CdpError::invalid("No session with given id"))?;
        let (id, parent) = (id.clone(), found.parent.clone());
        if found.is_waiting {
            self.tell(&id, "Runtime.runIfWaitingForDebugger", json!({}));
        }
        *params = Params::default();
        params.set("sessionId", id);
        Ok(parent)
    }

    fn auto_attach(&mut self, call: Call, session: &str, params: &Params) -> Outcome {
        let (is_on, waits) =
            (params.need("autoAttach")?, params.is_true("waitForDebuggerOnStart")?);
        let filter = filter(params)?.unwrap_or_default();
        let auto_attach = &mut self.sessions.get_mut(session).expect("it was checked").auto_attach;
        let targets = auto_attach.take().map(|old| old.targets).unwrap_or_default();
        if is_on {
            *auto_attach = Some(AutoAttach { filter, waits, targets });
            let mut own = self.targets.clone();
            own.retain(|target| self.owner(target) == Some(call.agent));
            own.iter().for_each(|target| self.offer(target));
        } else {
            for id in keys(&self.sessions, |it| {
                it.announcer == session && targets.iter().any(|id| it.is_on(id))
            }) {
                let parent = self.sessions[&id].parent.clone();
                self.release(&parent, &id);
            }
        }
        self.answer_after_attaching(call, nothing());
        Ok(None)
    }

    fn discover(&mut self, call: &Call, session: &str, params: &Params) -> Outcome {
        let new = params.need::<bool>("discover")?.then_some(filter(params)?.unwrap_or_default());
        let slot = &mut self.sessions.get_mut(session).expect("it was checked").discover;
        let old = std::mem::replace(slot, new.clone());
        let passes =
            |filter: &Option<Filter>, kind| filter.as_ref().is_some_and(|it| it.passes(kind));
        let own = self.targets.iter().filter(|target| self.owner(target) == Some(call.agent));
        let unheard: Vec<_> = [&self.clients[&call.client].browser]
            .into_iter()
            .chain(own)
            .filter(|target| passes(&new, &target.kind) && !passes(&old, &target.kind))
            .map(|target| field("targetInfo", &target.info))
            .collect();
        unheard.iter().for_each(|params| self.emit(session, "Target.targetCreated", params));
        Ok(Some(nothing()))
    }

    fn check_new_target(&self, call: &Call, params: &mut Params) -> Result<(), CdpError> {
        let url = Some(params.need::<String>("url")?).filter(|url| !url.is_empty());
        params.set("url", check_page_url(url.as_deref().unwrap_or("about:blank"))?.as_str());
        for name in ["hidden", "enableBeginFrameControl"] {
            if params.is_true(name)? {
                return Err(CdpError::invalid(format!("A shared browser does not offer {name}")));
            }
        }
        let (most, coming) = (
            self.settings.max_tabs,
            self.count_pending(call.agent, |follow_up| {
                matches!(follow_up, FollowUp::AwaitAttaching)
            }),
        );
        if self.tabs(call.agent) + coming >= most as usize {
            return Err(CdpError::refused(format!(
                "This sandbox has {most} tabs, which is the limit (browser.max_tabs)"
            )));
        }
        Ok(())
    }

    fn create_context(&mut self, call: Call, params: &Params, proxy: &Proxy) -> Outcome {
        if params
            .get::<Vec<String>>("originsWithUniversalNetworkAccess")?
            .is_some_and(|it| !it.is_empty())
        {
            return Err(CdpError::invalid(
                "A shared browser does not offer originsWithUniversalNetworkAccess",
            ));
        }
        let coming = self
            .count_pending(call.agent, |follow_up| matches!(follow_up, FollowUp::AddContext(_)));
        if self.contexts.values().filter(|it| it.agent == call.agent).count() + coming
            >= MAX_CONTEXTS
        {
            return Err(CdpError::refused(format!(
                "This sandbox has {MAX_CONTEXTS} contexts, which is the limit"
            )));
        }
        let disposed_with = params.is_true("disposeOnDetach")?.then(|| call.client.clone());
        self.new_context(call.agent, proxy.clone(), disposed_with, Requester::Client(call));
        Ok(None)
    }

    fn set_downloads(
        &mut self,
        call: Call,
        session: &str,
        context: &str,
        params: &Params,
    ) -> Outcome {
        let (behavior, wants_events) =
            (params.need::<String>("behavior")?, params.is_true("eventsEnabled")?);
        let saving = match behavior.as_str() {
            "allow" | "allowAndName" => Some(Saving {
                folder: params.need("downloadPath")?,
                is_named_by_guid: behavior != "allow",
            }),
            "deny" | "default" => None,
            _ => {
                return Err(CdpError::invalid(
                    "The behavior must be allow, allowAndName, deny or default",
                ));
            }
        };
        if saving.as_ref().is_some_and(|saving| saving.folder.len() > MAX_PATH_BYTES) {
            return Err(CdpError::invalid(format!(
                "The downloadPath is over {MAX_PATH_BYTES} bytes"
            )));
        }
        let known = self
            .contexts
            .get_mut(context)
            .ok_or_else(|| CdpError::refused("The page's context is gone"))?;
        known.downloads = Some((call.client.clone(), saving));
        self.sessions.get_mut(session).expect("it was checked").wants_download_events =
            wants_events;
        self.allow_downloads(context, behavior != "deny", Requester::Client(call));
        Ok(None)
    }

    /// On a browser session, Chromium would apply this setting to every agent. So it is applied to
    /// each of the client's pages instead.
    fn ignore_certificates(&mut self, call: &Call, ignore: bool) -> Outcome {
        self.clients.get_mut(&call.client).expect("it was checked").ignores_certificates = ignore;
        let is_page =
            |target: &Option<super::Target>| target.as_ref().is_some_and(super::Target::is_page);
        for id in keys(&self.sessions, |it| it.client == call.client && is_page(&it.target)) {
            self.tell(&id, "Security.setIgnoreCertificateErrors", json!({"ignore": ignore}));
        }
        Ok(Some(nothing()))
    }
}

fn filter(params: &Params) -> Result<Option<Filter>, CdpError> {
    match params.get::<Filter>("filter")? {
        Some(filter) if filter.bytes() > MAX_FILTER_BYTES => {
            Err(CdpError::invalid("The filter is too long"))
        }
        filter => Ok(filter),
    }
}

/// Requires flat sessions. The other mode wraps commands in strings, where the router would not see
/// them.
fn check_flat(params: &Params) -> Result<(), CdpError> {
    params
        .is_true("flatten")?
        .then_some(())
        .ok_or_else(|| CdpError::invalid("A shared browser needs flatten: true"))
}
