//! Derives the OpenAPI file from handlers' signatures: each argument and the result describe their
//! own part of an operation. So the file can't drift from what a handler takes and returns.

use std::collections::BTreeMap;

use axum::Json;
use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use sandboxd_api::{Connection, ErrorBody};
use utoipa::openapi::path::{Operation, Parameter, ParameterIn};
use utoipa::openapi::request_body::RequestBody;
use utoipa::openapi::schema::{Array, Schema};
use utoipa::openapi::security::{
    ApiKey, ApiKeyValue, Http, HttpAuthScheme, SecurityRequirement, SecurityScheme,
};
use utoipa::openapi::{
    Components, Content, Header, Info, License, OpenApi, Paths, Ref, RefOr, Required, Response,
    Server,
};
use utoipa::{IntoParams, PartialSchema, ToSchema};

use crate::extract::{
    Caller, Id, IdempotencyKey, Object, OpenVolume, Origin, Owned, Params, Shared, Team,
};
use crate::reply::{self, Connected, Download, Empty, JsonWith, Page, Relayed};

const JSON: &str = "application/json";
const BYTES: &str = "application/octet-stream";
const API_KEY: &str = "apiKey";
const VOLUME_TOKEN: &str = "volumeToken";

/// An operation as it is being described, with the named schemas that it refers to.
#[derive(Default)]
pub struct Description {
    pub operation: Operation,
    pub schemas: Vec<(String, RefOr<Schema>)>,
}

impl Description {
    pub fn new(path: &str, id: &str, summary: &str) -> Self {
        let mut new = Self::default();
        new.operation.operation_id = Some(id.into());
        new.operation.summary = Some(summary.into());
        new.operation.security = Some(Vec::new());
        let error = Ref::from_response_name("Error").into();
        new.operation.responses.responses.insert("default".into(), error);
        let refusal = Ref::from_response_name("TooManyRequests").into();
        new.operation.responses.responses.insert("429".into(), refusal);
        for name in path.split('/').filter_map(|it| it.strip_prefix('{')?.strip_suffix('}')) {
            new.add_text(name, ParameterIn::Path, Required::True);
        }
        new
    }

    fn add(&mut self, parameter: Parameter) {
        self.operation.parameters.get_or_insert_default().push(RefOr::T(parameter));
    }

    fn add_text(&mut self, name: &str, place: ParameterIn, required: Required) {
        let parameter = Parameter::builder().name(name).parameter_in(place).required(required);
        self.add(parameter.schema(Some(String::schema())).build());
    }

    fn take(&mut self, media_type: &str, content: Content) {
        let body = RequestBody::builder().content(media_type, content).build();
        self.operation.request_body = Some(RefOr::T(body));
    }

    fn json<T: ToSchema>(&mut self) -> Content {
        T::schemas(&mut self.schemas);
        // A list has no name of its own. Its items are inline, and `schemas` has what they refer
        // to.
        if let list @ RefOr::T(Schema::Array(Array { .. })) = T::schema() {
            return Content::new(Some(list));
        }
        self.schemas.push((T::name().into(), T::schema()));
        Content::new(Some(Ref::from_schema_name(T::name())))
    }

    fn answer(&mut self, status: u16, json: Option<Content>) -> &mut Response {
        let reason = StatusCode::from_u16(status).ok().and_then(|it| it.canonical_reason());
        let mut response = Response::new(reason.unwrap_or_default());
        response.content.extend(json.map(|content| (JSON.into(), RefOr::T(content))));
        let responses = &mut self.operation.responses.responses;
        match responses.entry(status.to_string()).or_insert(RefOr::T(response)) {
            RefOr::T(response) => response,
            RefOr::Ref(_) => unreachable!("only errors are references"),
        }
    }

    fn answer_with<T: ToSchema>(&mut self, status: u16) -> &mut Response {
        let content = self.json::<T>();
        self.answer(status, Some(content))
    }
}

/// The whole file.
pub fn document(paths: Paths, schemas: BTreeMap<String, RefOr<Schema>>) -> OpenApi {
    let mut info = Info::new("sandboxd", env!("CARGO_PKG_VERSION"));
    info.description =
        Some("E2B's routes as sandboxd has them, and its own under `/sandboxd/v1`.".into());
    info.license = Some(License::new(env!("CARGO_PKG_LICENSE")));
    let error = Response::builder()
        .description("The cause, in words. 503 may carry Retry-After.")
        .content(JSON, Content::new(Some(ErrorBody::schema())));
    let wait = Header::builder()
        .schema(Some(u32::schema()))
        .description(Some("How many seconds to wait before trying again"));
    let refusal = Response::builder()
        .description("Nothing was done, because of a limit on requests or a quota, which it names.")
        .header("Retry-After", wait.build())
        .content(JSON, Content::new(Some(ErrorBody::schema())));
    let key = SecurityScheme::ApiKey(ApiKey::Header(ApiKeyValue::new("X-API-Key")));
    let mut components = Components::new();
    components.schemas = schemas;
    components.responses.insert("Error".into(), error.into());
    components.responses.insert("TooManyRequests".into(), refusal.into());
    components.add_security_scheme(API_KEY, key);
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    components.add_security_scheme(VOLUME_TOKEN, bearer);
    let mut document = OpenApi::new(info, paths);
    (document.servers, document.components) = (Some(vec![Server::new("/")]), Some(components));
    document
}

/// A handler's argument or result.
pub trait Describe {
    fn describe(_: &mut Description) {}
}

impl Describe for Shared {}
impl Describe for Origin {}
impl Describe for HeaderMap {}
impl Describe for Parts {}
impl Describe for axum::http::Uri {}
impl Describe for Request {}
/// The path itself names its parameters.
impl<T> Describe for Id<T> {}

impl Describe for Team {
    fn describe(it: &mut Description) {
        it.operation.security = Some(vec![SecurityRequirement::new(API_KEY, [""; 0])]);
    }
}

impl Describe for Caller {
    fn describe(it: &mut Description) {
        Team::describe(it);
    }
}

impl Describe for Owned {
    fn describe(it: &mut Description) {
        Team::describe(it);
    }
}

impl Describe for OpenVolume {
    fn describe(it: &mut Description) {
        it.operation.security = Some(vec![SecurityRequirement::new(VOLUME_TOKEN, [""; 0])]);
    }
}

impl Describe for reply::Csv {
    fn describe(it: &mut Description) {
        it.answer(200, None).content.insert("text/csv".into(), RefOr::T(Content::default()));
    }
}

impl Describe for Download {
    fn describe(it: &mut Description) {
        it.answer(200, None).content.insert(BYTES.into(), RefOr::T(Content::default()));
    }
}

impl Describe for IdempotencyKey {
    fn describe(it: &mut Description) {
        it.add_text("Idempotency-Key", ParameterIn::Header, Required::False);
    }
}

impl<T: IntoParams> Describe for Params<T> {
    fn describe(it: &mut Description) {
        T::into_params(|| Some(ParameterIn::Query)).into_iter().for_each(|one| it.add(one));
    }
}

impl<T: ToSchema> Describe for Object<T> {
    fn describe(it: &mut Description) {
        let content = it.json::<T>();
        it.take(JSON, content);
    }
}

impl Describe for Body {
    fn describe(it: &mut Description) {
        it.take(BYTES, Content::default());
    }
}

impl<T: Describe> Describe for reply::Result<T> {
    fn describe(it: &mut Description) {
        T::describe(it);
    }
}

impl<T: Describe> Describe for Relayed<T> {
    fn describe(it: &mut Description) {
        T::describe(it);
    }
}

impl<const STATUS: u16> Describe for Empty<STATUS> {
    fn describe(it: &mut Description) {
        it.answer(STATUS, None);
    }
}

impl<T: ToSchema> Describe for Json<T> {
    fn describe(it: &mut Description) {
        it.answer_with::<T>(200);
    }
}

impl<const STATUS: u16, T: ToSchema> Describe for JsonWith<STATUS, T> {
    fn describe(it: &mut Description) {
        it.answer_with::<T>(STATUS);
    }
}

impl<T: ToSchema> Describe for Page<T> {
    fn describe(it: &mut Description) {
        let header = Header::builder()
            .schema(Some(String::schema()))
            .description(Some("The `nextToken` of the next page, if there is one"));
        it.answer_with::<T>(200).headers.insert("X-Next-Token".into(), RefOr::T(header.build()));
    }
}

impl Describe for Connected {
    fn describe(it: &mut Description) {
        it.answer_with::<Connection>(200).description = "It was running".into();
        it.answer_with::<Connection>(201).description = "It has been resumed".into();
    }
}

/// An async function whose arguments and result all describe themselves.
pub trait Signature<Arguments> {
    fn describe(description: &mut Description);
}

macro_rules! signatures {
    ($(($($argument:ident),*))*) => {$(
        impl<F, R, $($argument: Describe),*> Signature<($($argument,)*)> for F
        where
            F: FnOnce($($argument),*) -> R,
            R: Future<Output: Describe>,
        {
            fn describe(description: &mut Description) {
                $($argument::describe(description);)*
                R::Output::describe(description);
            }
        }
    )*};
}

signatures! { () (A) (A, B) (A, B, C) (A, B, C, D) (A, B, C, D, E) (A, B, C, D, E, G) }
