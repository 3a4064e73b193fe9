//! Finds out what a request is for and who pays for it, and admits it if the payer's limits allow.
//!
//! A request is charged once, on the node that its client has called. It is charged to its address
//! only if it shows nothing better, so that clients behind one proxy don't share a limit.

mod holders;
mod turn;

use axum::body::Body;
use axum::http::Method;
use axum::http::request::Parts;
use sandboxd_store::Store;

use self::holders::Holders;
use self::turn::Turn;
use crate::app::App;
use crate::error::ApiError;
use crate::extract::key_in;
use crate::headers::HOPS_HEADER;
use crate::limits::{Account, Ticket, meter_request};
use crate::proxy::{Destination, Resolved, find_signer};
use crate::routes::signed_upload;
use crate::table::{AnsweredBy, Routes};

/// Trying this many sandboxes' tokens on a signed URL counts as one more request.
const TOKENS_PER_REQUEST: usize = 1000;
/// A signed URL that makes a node ask all others counts as this many more.
const CLUSTER_SEARCH_REQUESTS: u32 = 4;

#[derive(Debug, Default)]
pub struct Gate {
    holders: Holders,
}

pub struct Admitted {
    pub target: Resolved,
    /// A call that only reads has one.
    pub turn: Option<Turn>,
}

impl Gate {
    /// From here on, what `body` holds counts against the payer.
    pub async fn admit(
        &self,
        app: &App,
        routes: &Routes,
        parts: &Parts,
        body: &mut Body,
    ) -> Result<Admitted, ApiError> {
        let (ticket, accounts) = (Ticket::of(&parts.extensions), &app.limiter.accounts);
        let (destination, address) = (Destination::of(app, parts), ticket.connection().address);
        let is_relayed = parts.headers.contains_key(HOPS_HEADER);
        let is_api = matches!(destination, Ok(Destination::Api));
        // A load balancer must get its answer, which costs no more than a refusal.
        let is_free = is_relayed || (is_api && parts.uri.path() == "/health");
        let assign = |payers: &[Account]| {
            ticket.set_owner(accounts, payers.last().expect("somebody pays").clone());
            if is_free { Ok(()) } else { ticket.open(accounts, payers) }
        };

        let known = match &destination {
            Ok(Destination::Api) => self.payers_of_call(app, routes, parts).await,
            Ok(Destination::Port(target)) => self
                .holders
                .find(app, &target.id)
                .map(|it| it.payers(app, Some(target.port), parts)),
            _ => None,
        };
        let mut is_known = known.is_some();
        let stranger = if is_relayed { Account::Nodes } else { Account::Address(address) };
        let payers = known.unwrap_or_else(|| vec![stranger]);
        assign(&payers)?;
        let signatures = Account::Signatures(address);
        match &destination {
            _ if is_free => {}
            Ok(Destination::Signed(_)) => accounts.take(&signatures)?,
            _ => payers.iter().try_for_each(|payer| accounts.take(payer))?,
        }
        *body = meter_request(std::mem::take(body), &ticket, parts.extensions.get());

        let take_turn = async |account: &Account| match is_free {
            true => None,
            false => accounts.get(account).turns.clone().acquire_owned().await.ok(),
        };
        let target = match destination {
            Ok(Destination::Api) => {
                let is_read = [Method::GET, Method::HEAD].contains(&parts.method);
                let turn = match &payers[..] {
                    [payer @ (Account::Key(_) | Account::Address(_))] if is_read => {
                        take_turn(payer).await.map(Turn)
                    }
                    _ => None,
                };
                return Ok(Admitted { target: Ok(None), turn });
            }
            Ok(Destination::Port(target)) => Ok(target),
            Ok(Destination::Signed(url)) => {
                let _turn = take_turn(&signatures).await;
                let (target, tried) = find_signer(app, url).await;
                if !is_free {
                    let asks_nodes = app.node.is_some() && target.is_err();
                    let work = u32::try_from(tried / TOKENS_PER_REQUEST).unwrap_or(u32::MAX);
                    accounts
                        .owe(&signatures, work + u32::from(asks_nodes) * CLUSTER_SEARCH_REQUESTS);
                }
                target
            }
            Err(error) => Err(error),
        };
        if let (Ok(target), false) = (&target, is_known) {
            let mut holder = self.holders.find(app, &target.id);
            if holder.is_none() {
                let _turn = take_turn(&payers[0]).await;
                holder = self.holders.look_up(app, &target.id).await;
            }
            // The address has paid for finding the sandbox. The stream is its team's.
            if let Some(holder) = holder {
                assign(&holder.payers(app, Some(target.port), parts))?;
                is_known = true;
            }
        }
        if is_known {
            ticket.hold_stream();
        }
        Ok(Admitted { target: target.map(Some), turn: None })
    }

    async fn payers_of_call(
        &self,
        app: &App,
        routes: &Routes,
        parts: &Parts,
    ) -> Option<Vec<Account>> {
        // A flood of wrong keys would keep the database busy, so this doesn't ask that for each. It
        // only decides who pays, and the handler checks the key again.
        if let Some(key) = key_in(&parts.headers) {
            let hash = Store::hash_of_key(key);
            if app.keys.is_operator(key)
                || app.keys.operators_team(key).is_some()
                || app.keys.table().by_hash(&hash).is_some()
            {
                return Some(vec![Account::Key(hash)]);
            }
        }
        match routes.answered_by(&parts.method, parts.uri.path()) {
            (AnsweredBy::BuilderOfUpload, token) => {
                Some(vec![Account::Team(signed_upload(app, token)?.0)])
            }
            (AnsweredBy::AnyNode, id) if parts.uri.path().starts_with("/volumecontent/") => {
                let key = app.keys.table().by_volume_token(id, &parts.headers)?;
                Some(vec![Account::Team(key.team.clone()?)])
            }
            (AnsweredBy::Owner, id) if parts.uri.path().contains("/browser/") => {
                let holder = self.holders.find(app, id);
                holder.map(|holder| holder.payers(app, None, parts))
            }
            _ => None,
        }
    }
}
