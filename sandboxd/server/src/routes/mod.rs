//! Every route of the API: E2B's, and sandboxd's own under `/sandboxd/v1/`. The files here turn a
//! request into a call to one of the daemon's parts, and the result into an answer.

mod browser;
mod build_plan;
mod builds;
mod create;
mod durable;
mod events;
mod history;
mod idempotent;
mod images;
mod keys;
mod lifecycle;
mod list;
mod logs;
mod metrics;
mod network;
mod overview;
mod pages;
mod paging;
mod preview;
mod quotas;
mod sandboxes;
mod secrets;
mod snapshots;
mod tags;
mod teams;
mod templates;
mod transfers;
mod tunnel;
mod unsupported;
mod uploads;
mod usage;
mod views;
mod volume_content;
mod volumes;
mod webhooks;

use std::marker::PhantomData;
use std::sync::LazyLock;

use axum::Json;
use axum::routing::MethodRouter;
use sandboxd_api::{BrowserTab, BrowserVersion};

pub use self::uploads::signed_upload;
use crate::reply::{Empty, Relayed};
use crate::table::{AnsweredBy, Table};

type WebSocket = Empty<101>;

/// Each route has its method and path, its handler, and its id and summary in the OpenAPI file.
#[rustfmt::skip]
pub fn table() -> Table {
    Table::default()
        .answered_by(AnsweredBy::AnyNode)
        .undocumented("GET /health", async || "Health check successful")
        .undocumented("GET /metrics", metrics::prometheus)
        .undocumented("GET /", pages::to_dashboard)
        .undocumented("GET /dashboard", pages::to_dashboard)
        .undocumented("GET /dashboard/", pages::index)
        .undocumented("GET /dashboard/{name}", pages::dashboard)
        .undocumented("GET /sandboxd/v1/teams", teams::list)
        .undocumented("POST /sandboxd/v1/exports", transfers::export)
        .undocumented("POST /sandboxd/v1/imports", transfers::import)
        .route("GET /sandboxd/v1/openapi.json", describe,
            "describe", "This file")
        .route("GET /sandboxd/v1/overview", overview::get,
            "overview", "The team's sandboxes, their cost and its last 500 starts")
        .route("GET /sandboxes", list::v1,
            "listSandboxesV1", "List the running sandboxes")
        .route("GET /v2/sandboxes", list::v2,
            "listSandboxes", "List sandboxes")
        .route("GET /sandboxes/metrics", metrics::latest,
            "latestMetrics", "The latest sample of several sandboxes")
        .route("GET /snapshots", snapshots::list,
            "listSnapshots", "List named snapshots")
        .route("GET /sandboxd/v1/quotas", quotas::get,
            "quotas", "The team's quotas, and how much of each it uses")
        .route("GET /default-templates", templates::stock,
            "listStockTemplates", "List the stock templates")
        .route("GET /templates", templates::list_v1,
            "listTemplatesV1", "List all of the team's templates")
        .route("GET /v2/templates", templates::list_v2,
            "listTemplates", "List the team's templates")
        .route("GET /templates/{id}", templates::get_v1,
            "getTemplateV1", "Describe a template and its builds")
        .route("GET /v2/templates/{id}", templates::get_v2,
            "getTemplate", "Describe a template")
        .route("PATCH /templates/{id}", templates::update,
            "updateTemplateV1", "Keep a template private")
        .route("PATCH /v2/templates/{id}", templates::update,
            "updateTemplate", "Keep a template private")
        .route("GET /templates/aliases/{id}", templates::alias,
            "findTemplate", "Check that a template or a snapshot exists")
        .route("POST /sandboxd/v1/templates/{id}/prepare", templates::prepare,
            "prepareTemplate", "Do what a first create would wait for, which can take minutes")
        .route("POST /templates/tags", tags::add,
            "addTags", "Give a build more tags")
        .route("GET /templates/{id}/tags", tags::list,
            "listTags", "List a template's tags")
        .route("GET /templates/{id}/tags/count", tags::count,
            "countTags", "Count a template's tags")
        .route("GET /templates/{id}/tags/exists", tags::exists,
            "findTag", "Check whether a tag exists")
        .route("POST /v3/templates", builds::create,
            "createBuild", "Ask for a build of a template")
        .route("GET /templates/{id}/builds", templates::builds,
            "listBuilds", "List a template's builds")
        .route("GET /templates/{id}/builds/{build}/status", builds::status,
            "buildStatus", "Follow a build")
        .route("GET /templates/{id}/builds/{build}/logs", builds::logs,
            "buildLogs", "Read a build's log")
        .route("POST /secrets", secrets::create,
            "createSecret", "Store a secret")
        .route("GET /secrets", secrets::list,
            "listSecrets", "List the team's secrets")
        .route("GET /secrets/{id}", secrets::get,
            "getSecret", "Describe a secret by its id or its name")
        .route("POST /secrets/{id}", secrets::update,
            "updateSecret", "Give a secret a new value, for running sandboxes too")
        .route("DELETE /secrets/{id}", secrets::delete,
            "deleteSecret", "Delete a secret")
        .route("GET /sandboxd/v1/events", events::list,
            "listEvents", "Read the team's events, of every category")
        .route("GET /events/sandboxes", events::of_team,
            "listLifecycleEvents", "Read the events of all sandboxes' lives")
        .route("GET /events/sandboxes/{id}", events::of_sandbox,
            "listSandboxEvents", "Read the events of one sandbox's life")
        .route("GET /sandboxd/v1/ended-sandboxes", events::ended,
            "listEndedSandboxes", "List the sandboxes that have ended, newest first")
        .route("GET /unstable/sandboxes/{id}/record", events::record,
            "sandboxRecord", "Describe a sandbox that may have ended")
        .route("POST /events/webhooks", webhooks::create,
            "createWebhook", "Have events sent to a URL")
        .route("GET /events/webhooks", webhooks::list,
            "listWebhooks", "List the team's webhooks")
        .route("GET /events/webhooks/{id}", webhooks::get,
            "getWebhook", "Describe a webhook")
        .route("PATCH /events/webhooks/{id}", webhooks::update,
            "updateWebhook", "Change a webhook")
        .route("DELETE /events/webhooks/{id}", webhooks::delete,
            "deleteWebhook", "Delete a webhook")
        .route("GET /events/webhooks/{id}/deliveries", webhooks::deliveries,
            "listDeliveries", "See what has been sent to a webhook, newest first")
        .route("GET /teams", teams::own,
            "listTeams", "Describe the key's team")
        .route("GET /teams/{id}/metrics", usage::metrics,
            "teamMetrics", "How many sandboxes ran and started in each minute")
        .route("GET /teams/{id}/metrics/max", usage::max,
            "maxTeamMetric", "The highest of those")
        .route("GET /sandboxd/v1/usage", usage::json,
            "usage", "What the team has used, by the hour, day or month")
        .route("GET /sandboxd/v1/usage.csv", usage::csv,
            "usageAsCsv", "The same as CSV")
        .route("GET /api-keys", keys::list,
            "listKeys", "List the team's API keys")
        .route("POST /api-keys", keys::create,
            "createKey", "Make an API key, which takes an admin key")
        .route("PATCH /api-keys/{id}", keys::rename,
            "renameKey", "Rename an API key")
        .route("DELETE /api-keys/{id}", keys::delete,
            "deleteKey", "Revoke an API key")
        .route("POST /volumes", volumes::create,
            "createVolume", "Create a volume")
        .route("GET /volumes", volumes::list,
            "listVolumes", "List the team's volumes")
        .route("GET /volumes/{id}", volumes::get,
            "getVolume", "Describe a volume by its id or its name, and get its token")
        .route("DELETE /volumes/{id}", volumes::delete,
            "deleteVolume", "Delete a volume that no sandbox mounts")
        .route("POST /sandboxd/v1/volumes/{id}/freeze", volumes::freeze,
            "freezeVolume", "Make a volume a dataset, which never changes again")
        .route("GET /volumecontent/{id}/path", volume_content::stat,
            "statVolumePath", "Describe a file or a folder of a volume")
        .route("PATCH /volumecontent/{id}/path", volume_content::change,
            "changeVolumePath", "Change its owner or its mode")
        .route("DELETE /volumecontent/{id}/path", volume_content::remove,
            "removeVolumePath", "Delete a file, or a folder with all that is in it")
        .route("GET /volumecontent/{id}/dir", volume_content::list,
            "listVolumeFolder", "List a folder of a volume")
        .route("POST /volumecontent/{id}/dir", volume_content::make_folder,
            "makeVolumeFolder", "Make a folder in a volume")
        .route("GET /volumecontent/{id}/file", volume_content::read,
            "readVolumeFile", "Download a file of a volume")
        .route("PUT /volumecontent/{id}/file", volume_content::write,
            "writeVolumeFile", "Upload a file to a volume")

        .answered_by(AnsweredBy::NewOwner)
        .route("POST /sandboxes", create::v1,
            "createSandboxV1", "Start a sandbox")
        .route("POST /v2/sandboxes", create::v2,
            "createSandbox", "Start a sandbox")

        .answered_by(AnsweredBy::NextOwner)
        .route("POST /sandboxes/{id}/connect", lifecycle::connect,
            "connectV1", "Get a sandbox's tokens, and resume it if it is paused")
        .route("POST /v2/sandboxes/{id}/connect", lifecycle::connect,
            "connect", "Get a sandbox's tokens, and resume it if it is paused")
        .route("POST /sandboxes/{id}/resume", lifecycle::resume,
            "resume", "Resume a paused sandbox")

        .answered_by(AnsweredBy::Owner)
        .route("GET /sandboxes/{id}", sandboxes::get,
            "getSandbox", "Describe a sandbox")
        .route("DELETE /sandboxes/{id}", sandboxes::kill,
            "kill", "End a sandbox and delete its files")
        .route("POST /sandboxes/{id}/timeout", sandboxes::set_timeout,
            "setTimeout", "Set a sandbox's timeout")
        .route("POST /sandboxes/{id}/refreshes", sandboxes::refresh,
            "refresh", "Extend a sandbox's timeout")
        .route("POST /sandboxes/{id}/pause", lifecycle::pause,
            "pause", "Pause a sandbox")
        .route("PUT /sandboxes/{id}/paused-retention", lifecycle::set_retention,
            "setRetention", "Set how long it is kept while paused")
        .route("PUT /sandboxes/{id}/network", network::update,
            "setNetwork", "Replace a sandbox's outbound rules")
        .route("PATCH /sandboxd/v1/sandboxes/{id}/metadata", sandboxes::change_metadata,
            "changeMetadata", "Set and remove a sandbox's labels")
        .route("POST /sandboxd/v1/sandboxes/{id}/preview", preview::link,
            "previewLink", "Get a link with which a person can open a port")
        .route("GET /sandboxd/v1/sandboxes/{id}/tunnel", tunnel::open,
            "openTunnel", "Upgrade to a TCP connection to a port")
        .route("POST /sandboxd/v1/sandboxes/{id}/ssh-server", tunnel::install_ssh,
            "installSshServer", "Give a sandbox an SSH server, unless it has one")
        .route("POST /sandboxes/{id}/fork", snapshots::fork,
            "fork", "Start copies of a sandbox")
        .route("POST /sandboxes/{id}/snapshots", snapshots::create,
            "createSnapshot", "Save a sandbox as a named snapshot")
        .route("POST /sandboxd/v1/sandboxes/{id}/rollback", snapshots::roll_back,
            "rollBack", "Return a sandbox to a snapshot, or to a step of its history")
        .route("GET /sandboxd/v1/sandboxes/{id}/history", history::get,
            "history", "List a sandbox's steps")
        .route("PUT /sandboxd/v1/sandboxes/{id}/history", history::start,
            "startHistory", "Have a sandbox take a checkpoint after each step")
        .route("DELETE /sandboxd/v1/sandboxes/{id}/history", history::delete,
            "deleteHistory", "Stop that, and delete its steps and their checkpoints")
        .route("POST /sandboxd/v1/sandboxes/{id}/diff", history::diff,
            "diff", "List the files that differ between two states")
        .route("POST /sandboxd/v1/sandboxes/{id}/resize", lifecycle::resize,
            "resize", "Boot a sandbox's files with other amounts of CPU, memory or disk")
        .route("GET /sandboxes/{id}/metrics", metrics::history,
            "metrics", "A sandbox's samples of the last hour")
        .route("GET /sandboxd/v1/sandboxes/{id}/memory", metrics::memory,
            "memory", "What a sandbox costs the host")
        .route("GET /sandboxes/{id}/logs", logs::v1,
            "logsV1", "Read a sandbox's log")
        .route("GET /v2/sandboxes/{id}/logs", logs::v2,
            "logs", "Read a sandbox's log")
        .route("POST /sandboxd/v1/sandboxes/{id}/browser", browser::open,
            "openBrowser", "Give a sandbox a browser")
        .route("POST /sandboxd/v1/sandboxes/{id}/browser-actions", browser::act,
            "actInBrowser", "Take one step of the agents' browser tool")
        .route("GET /sandboxd/v1/sandboxes/{id}/browser/{token}", browser::forward::<WebSocket>,
            "connectBrowser", "Speak CDP over a WebSocket")
        .route("GET /sandboxd/v1/sandboxes/{id}/browser/{token}/json/version", browser::forward::<Json<BrowserVersion>>,
            "browserVersion", "Describe the browser")
        .route("GET /sandboxd/v1/sandboxes/{id}/browser/{token}/json/list", browser::forward::<Json<Vec<BrowserTab>>>,
            "browserTabs", "List the sandbox's tabs")
        .undocumented("GET /sandboxd/v1/sandboxes/{id}/browser/{token}/", browser::forward::<()>)
        .undocumented("GET /sandboxd/v1/sandboxes/{id}/browser/{token}/{*rest}", browser::forward::<()>)

        .answered_by(AnsweredBy::Builder)
        .route("GET /templates/{id}/files/{hash}", uploads::link,
            "uploadLink", "Get a URL to upload a step's files to")
        .route("POST /v2/templates/{id}/builds/{build}", builds::start,
            "startBuild", "Start a build")
        .route("DELETE /templates/{id}", templates::delete,
            "deleteTemplate", "Delete a template, a snapshot, or one tag")
        .route("DELETE /templates/tags", tags::remove,
            "removeTags", "Remove tags")
        .route("POST /sandboxd/v1/pulls", images::pull,
            "pullImage", "Pull an image, so that no create waits for it")
        .route("GET /sandboxd/v1/pulls", images::list_pulls,
            "listPulls", "The team's pulls that are under way")
        .route("DELETE /sandboxd/v1/build-cache", builds::empty_cache,
            "emptyBuildCache", "Empty the team's cache of images, uploads and steps")

        .answered_by(AnsweredBy::BuilderOfUpload)
        .route("PUT /sandboxd/v1/uploads/{id}", uploads::receive,
            "upload", "Send a step's files, or an image's archive")

        .fallbacks(|router| {
            // E2B has more methods on these paths, for builds that need Docker.
            let more = || MethodRouter::new().fallback(unsupported::no_route);
            ["/templates", "/v2/templates", "/templates/{id}"]
                .iter()
                .fold(router, |router, path| router.route(path, more()))
                .fallback(unsupported::no_route)
                .method_not_allowed_fallback(unsupported::wrong_method)
        })
}

async fn describe() -> Relayed<Json<serde_json::Value>> {
    static FILE: LazyLock<String> =
        LazyLock::new(|| table().openapi().to_pretty_json().expect("it has only strings as keys"));
    Relayed(pages::file("openapi.json", &FILE), PhantomData)
}
