//! Ways into a sandbox other than HTTP: plain TCP, and SSH.

use std::marker::PhantomData;

use axum::Json;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use sandboxd_api::{SshServer, TUNNEL_PROTOCOL, TunnelPort};
use sandboxd_machine::Unreachable;

use crate::error::ApiError;
use crate::extract::{Caller, Owned, Params, Shared};
use crate::limits::Ticket;
use crate::proxy::relay;
use crate::reply::{Empty, Relayed, Result};

pub async fn open(
    app: Shared,
    caller: Caller,
    Owned(sandbox): Owned,
    Params(TunnelPort { port }): Params<TunnelPort>,
    mut request: Request,
) -> Result<Relayed<Empty<101>>> {
    caller.refuse_read_only()?;
    let asked = request.headers().get(header::UPGRADE);
    if !asked.is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(TUNNEL_PROTOCOL.as_bytes())) {
        return Err(ApiError::bad_request(
            "a tunnel needs HTTP/1.1, and the headers `Connection: upgrade` and `Upgrade: tcp`",
        ));
    }
    let active = app.keys.find(|table| table.admit(&caller.team)).await;
    let grant = caller.key.grant().and(active.ok_or_else(ApiError::suspended)?);
    let guest = sandbox.reach().await?;
    let server = guest.connect(port).await.map_err(|error: Unreachable| {
        let id = &sandbox.record().id;
        ApiError::new(StatusCode::BAD_GATEWAY, format!("port {port} of sandbox {id}: {error}"))
    })?;
    app.events.record(
        &caller.team,
        &sandbox.record().id,
        sandboxd_events::kind::TUNNEL,
        serde_json::json!({"port": port}),
    );
    let (ticket, client) = (Ticket::of(request.extensions()), hyper::upgrade::on(&mut request));
    tokio::spawn(relay(ticket, client, async { Some(server) }, async move {
        tokio::select! {
            () = guest.ended() => {}
            () = grant.ended() => {}
        }
    }));
    let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, TUNNEL_PROTOCOL)];
    Ok(Relayed((StatusCode::SWITCHING_PROTOCOLS, headers).into_response(), PhantomData))
}

/// The server is given only to sandboxes that ask for it, so the others pay nothing.
pub async fn install_ssh(app: Shared, Owned(sandbox): Owned) -> Result<Json<SshServer>> {
    let (guest, program) = (sandbox.reach().await?, guest_image::SshServer::program());
    let (folder, archive) = (guest_image::SshServer::PARENT, app.templates.ssh_server());
    guest.install(&sandbox.record(), &program, folder, archive).await?;
    Ok(Json(SshServer { program }))
}
