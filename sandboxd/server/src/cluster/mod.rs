//! In a cluster, any node takes any request. This decides which node must answer it.

pub mod peer;
pub mod relay;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use sandboxd_api::{IDEMPOTENCY_KEY_HEADER, NewSandbox};
use sandboxd_cluster::{Node, NotSent};
use sandboxd_common::Membership;
use sandboxd_sandbox::Sandbox;
use sandboxd_store::{NodeRecord, TeamId};

use self::relay::{hops, pass_on, search};
use crate::app::App;
use crate::body::{SharedBody, drain};
use crate::dispatch::answer_here;
use crate::error::ApiError;
use crate::extract::{parse_object, read_body, team_of};
use crate::headers::{NODE_HEADER, TRIED_HEADER, requested_node};
use crate::limits::Ticket;
use crate::proxy::Resolved;
use crate::table::{AnsweredBy, Routes};

const MAX_HOPS: u32 = 8;
const MAX_OWNERS: usize = 100_000;
/// A create is offered to further nodes only for this long. A node that refuses does so at once.
const OFFER_TIMEOUT: Duration = Duration::from_secs(5);

/// The node on which each sandbox was last seen. If it has moved, that node passes the request on.
#[derive(Debug, Default)]
pub struct Owners(Mutex<HashMap<String, String>>);

impl Owners {
    fn get(&self, id: &str) -> Option<String> {
        self.0.lock().get(id).cloned()
    }

    fn note(&self, id: &str, node: &str) {
        let mut owners = self.0.lock();
        if owners.len() >= MAX_OWNERS {
            owners.clear();
        }
        owners.insert(id.into(), node.into());
    }
}

/// What a request is about, as far as that decides which node answers it.
enum Subject {
    Sandbox {
        id: String,
        resumes: bool,
    },
    /// A signed URL that no sandbox on this node has signed.
    Signed,
    Create,
    /// The team is given here if the request carries no key.
    Build(Option<TeamId>),
    Other,
}

impl Subject {
    fn of(routes: &Routes, target: &Resolved, request: &Request) -> Self {
        match target {
            Ok(None) => {}
            Ok(Some(target)) => return Self::Sandbox { id: target.id.clone(), resumes: false },
            Err(error) if error.status() == StatusCode::UNAUTHORIZED => return Self::Signed,
            Err(_) => return Self::Other,
        }
        let (answered_by, id) = routes.answered_by(request.method(), request.uri().path());
        match answered_by {
            AnsweredBy::AnyNode => Self::Other,
            AnsweredBy::Owner => Self::Sandbox { id: id.into(), resumes: false },
            AnsweredBy::NextOwner => Self::Sandbox { id: id.into(), resumes: true },
            AnsweredBy::NewOwner => Self::Create,
            AnsweredBy::Builder => Self::Build(None),
            AnsweredBy::BuilderOfUpload => {
                Self::Build(id.split('.').next().map(|it| it.to_owned().into()))
            }
        }
    }
}

struct Routing<'a> {
    app: &'a App,
    node: &'a Node,
    routes: &'a Routes,
    owners: &'a Owners,
    target: Resolved,
    parts: Parts,
    /// It can be offered to another node for as long as nobody has read from it.
    body: SharedBody,
}

pub async fn route(
    app: &App,
    node: &Node,
    routes: &Routes,
    owners: &Owners,
    target: Resolved,
    request: Request,
) -> Response {
    let (subject, (parts, body)) = (Subject::of(routes, &target, &request), request.into_parts());
    let mut routing =
        Routing { app, node, routes, owners, target, parts, body: SharedBody::new(body) };
    match routing.answer(subject).await {
        Ok(response) => response,
        Err(error) => {
            drain(Body::new(routing.body)).await;
            error.into_response()
        }
    }
}

fn unavailable(message: String) -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, format!("{message}; try again later"))
}

fn silent(node: &NodeRecord, error: &anyhow::Error) -> ApiError {
    tracing::debug!(node = node.name, "passing on a request: {error:#}");
    unavailable(format!("the node {} gave no answer", node.name))
}

impl Routing<'_> {
    async fn answer(&mut self, subject: Subject) -> Result<Response, ApiError> {
        if !self.node.members().has_lease() && self.parts.uri.path() != "/metrics" {
            let name = self.node.members().name();
            return Err(unavailable(format!("the node {name} has lost touch with the database")));
        }
        match (subject, hops(&self.parts)) {
            (_, MAX_HOPS..) => Err(unavailable("the sandbox keeps moving".into())),
            (Subject::Sandbox { id, resumes }, _) => self.follow(&id, resumes).await,
            (Subject::Create, 0) => self.place().await,
            (Subject::Signed, 0) => {
                let path =
                    format!("/peer/v1/signed?{}", self.parts.uri.query().unwrap_or_default());
                self.at(search(self.node, &path).await).await
            }
            (Subject::Build(team), 0) => {
                let team = match team {
                    Some(team) => team,
                    None => team_of(self.app, &self.parts.headers).await?,
                };
                self.at(self.node.build_node(&team)).await
            }
            _ => Ok(self.here(self.body()).await),
        }
    }

    fn body(&self) -> Body {
        Body::new(self.body.clone())
    }

    fn is_here(&self, node: &NodeRecord) -> bool {
        node.name == self.node.members().name()
    }

    async fn here(&self, body: Body) -> Response {
        let request = Request::from_parts(self.parts.clone(), body);
        let mut response =
            answer_here(self.app, self.routes.router.clone(), self.target.clone(), request).await;
        // In place of any that a guest has sent.
        let name = self.node.members().name().try_into().expect("a name is plain");
        response.headers_mut().insert(NODE_HEADER, name);
        response
    }

    /// With no node, this one answers.
    async fn at(&self, node: Option<NodeRecord>) -> Result<Response, ApiError> {
        match node.filter(|node| !self.is_here(node)) {
            Some(to) => pass_on(self.node, &to, &self.parts, self.body())
                .await
                .map_err(|it| silent(&to, &it)),
            None => Ok(self.here(self.body()).await),
        }
    }

    async fn follow(&mut self, id: &str, resumes: bool) -> Result<Response, ApiError> {
        let owners = self.owners;
        let (mut guess, mut may_retry) = (owners.get(id).filter(|_| hops(&self.parts) == 0), true);
        for _ in 0..MAX_HOPS {
            if let Some(sandbox) = self.app.sandboxes.find(id) {
                if sandbox.is_moving() {
                    sandbox.flush().await;
                } else if !(resumes && self.pass_to_better_node(&sandbox).await?) {
                    return Ok(self.here(self.body()).await);
                }
                guess = None;
                continue;
            }
            let guessed = guess.take().and_then(|name| self.node.members().node(&name));
            let guessed = guessed.filter(|it| it.is_up && it.has_lease && !self.is_here(it));
            let owner = match guessed {
                None => self.owner(id).await?,
                guessed => guessed,
            };
            let Some(owner) = owner else {
                return Ok(self.here(self.body()).await);
            };
            if self.is_here(&owner) {
                self.node.take_up(id).await?;
                continue;
            }
            match pass_on(self.node, &owner, &self.parts, self.body()).await {
                Ok(response) => {
                    let name = response.headers().get(NODE_HEADER).and_then(|it| it.to_str().ok());
                    name.inspect(|name| owners.note(id, name));
                    return Ok(response);
                }
                // It may have left since we last looked.
                Err(error) if error.is::<NotSent>() && std::mem::take(&mut may_retry) => {
                    self.node.members().read(&[owner.name]).await?;
                }
                Err(error) => return Err(silent(&owner, &error)),
            }
        }
        Err(unavailable("the sandbox keeps moving".into()))
    }

    /// None if it has ended, or never was. While the database is down, the nodes are asked.
    async fn owner(&self, id: &str) -> Result<Option<NodeRecord>, ApiError> {
        let members = &self.node.members();
        let name = match self.app.store.sandbox(id).await {
            Ok(Some(record)) if record.ended.is_none() => record.node,
            Ok(_) => return Ok(None),
            Err(error) => {
                let found = search(self.node, &format!("/peer/v1/sandboxes/{id}")).await;
                return found.map(Some).ok_or_else(|| error.into());
            }
        };
        if members.node(&name).is_none_or(|it| !it.is_up || !it.has_lease) {
            members.read(std::slice::from_ref(&name)).await?;
            // Its sandboxes would come to some node within seconds anyway.
            if members.node(&name).is_some_and(|it| !it.is_up) && !members.is_draining() {
                members.take_sandboxes_of_down_nodes().await?;
                return Ok(members.node(members.name()));
            }
        }
        Ok(members.node(&name))
    }

    /// Says whether a paused sandbox has gone to a node that had better resume it.
    async fn pass_to_better_node(&mut self, sandbox: &Arc<Sandbox>) -> Result<bool, ApiError> {
        let (record, headers) = (sandbox.record(), &mut self.parts.headers);
        if !record.seems_paused() || team_of(self.app, headers).await? != record.team {
            return Ok(false);
        }
        let tried: Vec<_> =
            headers.get_all(TRIED_HEADER).iter().flat_map(|it| it.to_str()).collect();
        let Some(better) =
            self.node.better_node(&record, &tried, requested_node(headers).as_deref()).await?
        else {
            return Ok(false);
        };
        headers
            .append(TRIED_HEADER, self.node.members().name().try_into().expect("a name is plain"));
        match self.node.move_to(sandbox, &better).await {
            // Another request has resumed it, moved it or killed it.
            Err(sandboxd_common::Error::Conflict(_)) => Ok(false),
            Err(_) if self.app.sandboxes.find(&record.id).is_none() => Ok(true),
            moved => Ok(moved.map(|()| true)?),
        }
    }

    async fn place(&self) -> Result<Response, ApiError> {
        let headers = &self.parts.headers;
        let team = team_of(self.app, headers).await?;
        let body = read_body(self.body(), &Ticket::of(&self.parts.extensions)).await?;
        let Ok(NewSandbox { template_id, .. }) = parse_object(&body) else {
            return Ok(self.here(body.into()).await);
        };
        let key = headers.get(IDEMPOTENCY_KEY_HEADER).and_then(|key| key.to_str().ok());
        let nodes =
            self.node.place(&team, &template_id, key, requested_node(headers).as_deref()).await?;
        let (started, mut answer) = (Instant::now(), Err(unavailable("no node is up".into())));
        for node in nodes.iter().take_while(|_| started.elapsed() < OFFER_TIMEOUT) {
            answer = match self.is_here(node) {
                true => Ok(self.here(body.clone().into()).await),
                false => match pass_on(self.node, node, &self.parts, body.clone().into()).await {
                    // It may have started the sandbox, so no other is asked.
                    Err(error) if !error.is::<NotSent>() => return Err(silent(node, &error)),
                    answer => answer.map_err(|error| silent(node, &error)),
                },
            };
            if answer.as_ref().is_ok_and(|it| it.status() != StatusCode::SERVICE_UNAVAILABLE) {
                break;
            }
        }
        answer
    }
}
