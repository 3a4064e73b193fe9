//! An MCP server with the tools of the SDK's LangChain toolkit. It is a client of the daemon, so
//! what guests and pages send is parsed here, and not by root.

mod computer;
mod content;
mod files;
mod history;
mod http;
mod python;
mod selection;
mod shell;
mod tools;

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ProgressNotificationParam, ServerCapabilities,
    ServerConfig, Tool,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use sandboxd_client::Client;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

pub use self::http::serve_http;
use self::selection::Sandboxes;
pub use self::selection::{Selection, Settings};
use self::tools::Call;

static TOOLS: LazyLock<Vec<Tool>> = LazyLock::new(|| {
    let specs = include_str!("../../../../sdk-python/src/sandboxd/langchain/tools.json");
    serde_json::from_str(specs).expect("it lists tools")
});
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);
const REPLACED: &str =
    "[Your earlier sandbox has ended, and this one is new. Your checkpoints remain.]";

/// Whose sandbox a call is for.
#[derive(Clone)]
struct Caller {
    client: Client,
    selection: Selection,
}

#[derive(Clone)]
struct Server {
    sandboxes: Arc<Sandboxes>,
    /// Over HTTP, each request has its own.
    caller: Option<Caller>,
}

impl Server {
    async fn call(
        &self,
        caller: &Caller,
        request: CallToolRequestParams,
        cancelled: &CancellationToken,
        blocks: &mut Vec<ContentBlock>,
    ) -> Result<()> {
        let call = Call::parse(&request.name, request.arguments.unwrap_or_default())?;
        let (guest, is_new) = self.sandboxes.sandbox(caller, call.seconds()).await?;
        // It may have been made without one.
        if self.sandboxes.keep_history() {
            guest.client.start_history(&guest.id).await?;
        }
        blocks.extend(is_new.then(|| ContentBlock::text(REPLACED)));
        blocks.extend(call.run(&guest, &caller.selection.checkpoints(), cancelled).await?);
        Ok(())
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("sandboxd", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let is_given = matches!(self.caller, Some(Caller { selection: Selection::Given(_), .. }));
        let has_desktop = is_given || self.sandboxes.may_have_desktops();
        let tools = TOOLS.iter().filter(|tool| has_desktop || tool.name != "computer");
        let tools = tools
            .filter(|tool| self.sandboxes.keep_history() || !history::TOOLS.contains(&&*tool.name));
        Ok(ListToolsResult::with_all_items(tools.cloned().collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let caller = self.caller.as_ref().or_else(|| http::caller(&context));
        let caller = caller.ok_or_else(|| ErrorData::internal_error("no caller is known", None))?;
        if !TOOLS.iter().any(|tool| tool.name == request.name) {
            return Err(ErrorData::invalid_params(
                format!("there is no tool '{}'", request.name),
                None,
            ));
        }
        // Over HTTP, progress turns the answer into an event, which is too small for an image.
        let (may_report, mut blocks) =
            (self.caller.is_some() || request.name == "shell", Vec::new());
        let called = tokio::select! {
            called = self.call(caller, request, &context.ct, &mut blocks) => called,
            never = report_progress(&context), if may_report => match never {},
        };
        Ok(match called {
            Ok(()) => CallToolResult::success(blocks),
            Err(error) => {
                blocks.push(ContentBlock::text(content::clip_error(&error)));
                CallToolResult::error(blocks)
            }
        }
        .into())
    }
}

/// Tells a client that has asked for progress how many seconds its call has taken, so that it goes
/// on waiting.
async fn report_progress(context: &RequestContext<RoleServer>) -> Infallible {
    let began = Instant::now();
    while let Some(token) = context.meta.get_progress_token() {
        sleep(PROGRESS_INTERVAL).await;
        let progress = ProgressNotificationParam::new(token, began.elapsed().as_secs_f64().floor());
        // The client may have left.
        let _ = context.peer.notify_progress(progress).await;
    }
    std::future::pending().await
}

pub async fn serve_stdio(
    client: Client,
    settings: Settings,
    selection: Selection,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let (sandboxes, caller) = (Arc::new(Sandboxes::new(settings)), Caller { client, selection });
    let server = Server { sandboxes, caller: Some(caller.clone()) };
    let serve = async {
        server.serve(rmcp::transport::stdio()).await?.waiting().await?;
        anyhow::Ok(())
    };
    let served = tokio::select! {
        served = serve => served,
        () = stop => Ok(()),
    };
    served.and(selection::leave(&caller).await)
}
