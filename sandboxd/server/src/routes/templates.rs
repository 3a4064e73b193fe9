//! Lists, describes and deletes templates. A template's id is its name.

use axum::Json;
use guest_image::{STOCK, Stock};
use guest_protocol::ENVD_VERSION;
use sandboxd_api::{
    Build, BuildFilter, Paging, Template, TemplateAlias, TemplateNames, TemplateUpdate,
    TemplateWithBuilds,
};
use sandboxd_artifacts::{DEFAULT_TAG, Name};
use sandboxd_store::{
    BuildRecord, BuildStatus, Cursor, SnapshotFilter, TagRecord, TeamId, UserTemplate,
};

use super::paging::Window;
use super::views;
use crate::error::{ApiError, refuse_unknown};
use crate::extract::{Id, Object, Params, Shared, Team};
use crate::reply::{Empty, NoContent, Page, Result};

/// Stands for the build of a stock template that nobody has used yet.
const NO_BUILD: &str = "00000000-0000-0000-0000-000000000000";

pub struct Described {
    template: UserTemplate,
    /// Newest first.
    builds: Vec<BuildRecord>,
    pub tags: Vec<TagRecord>,
    stock: Option<&'static Stock>,
}

impl Described {
    pub async fn find(app: &Shared, team: &TeamId, text: &str) -> Result<Self> {
        let name = Name::existing(text)?;
        match (app.store.user_template(team, &name.name).await?, Stock::named(&name.name)) {
            (Some(own), _) => Self::of(app, team, own).await,
            (None, Some(stock)) => Self::of_stock(app, stock).await,
            (None, None) => Err(name.missing().into()),
        }
    }

    async fn of(app: &Shared, team: &TeamId, template: UserTemplate) -> Result<Self> {
        let store = &app.store;
        Ok(Self {
            builds: store.builds(team, &template.name).await?,
            tags: store.tags(team, &template.name).await?,
            template,
            stock: None,
        })
    }

    async fn of_stock(app: &Shared, stock: &'static Stock) -> Result<Self> {
        let (row, shape) =
            (app.store.template(stock.name).await?, app.templates.stock_shape(stock));
        let build = BuildRecord {
            status: if row.is_some() { BuildStatus::Ready } else { BuildStatus::Waiting },
            id: row.map_or(NO_BUILD.into(), |row| row.build_id),
            cpus: shape.cpus,
            memory_mib: shape.memory_mib,
            disk_mib: shape.disk_mib,
            ..BuildRecord::default()
        };
        let tag = TagRecord {
            tag: DEFAULT_TAG.into(),
            build_id: build.id.clone(),
            created_at: build.created_at,
        };
        let template =
            UserTemplate { name: stock.name.into(), build_count: 1, ..UserTemplate::default() };
        Ok(Self { template, builds: vec![build], tags: vec![tag], stock: Some(stock) })
    }

    fn tags_of(&self, build: &BuildRecord) -> Vec<&str> {
        self.tags.iter().filter(|it| it.build_id == build.id).map(|it| it.tag.as_str()).collect()
    }

    fn build_view(&self, build: &BuildRecord) -> Build {
        Build {
            build_id: build.id.clone(),
            status: views::build_status(build.status),
            created_at: build.created_at,
            updated_at: build.finished_at.unwrap_or(build.created_at),
            finished_at: build.finished_at,
            cpu_count: build.cpus,
            memory_mb: build.memory_mib,
            disk_size_mb: build.disk_mib,
            envd_version: ENVD_VERSION.into(),
            tags: self.tags_of(build).into_iter().map(Into::into).collect(),
        }
    }

    fn view(&self) -> Template {
        let (template, none) =
            (&self.template, BuildRecord { id: NO_BUILD.into(), ..BuildRecord::default() });
        let usual = self.builds.iter().find(|build| self.tags_of(build).contains(&DEFAULT_TAG));
        let tagged = || self.builds.iter().find(|build| !self.tags_of(build).is_empty());
        let shown = usual.or_else(tagged).or(self.builds.first()).unwrap_or(&none);
        Template {
            template_id: template.name.clone(),
            names: vec![template.name.clone()],
            aliases: vec![template.name.clone()],
            tags: self.tags.iter().map(|it| it.tag.clone()).collect(),
            public: self.stock.is_some(),
            is_default: self.stock.is_some(),
            description: self.stock.map(|stock| stock.description.into()),
            created_at: template.created_at,
            updated_at: shown.finished_at.unwrap_or(shown.created_at),
            created_by: None,
            last_spawned_at: template.spawned_at,
            spawn_count: template.spawn_count,
            build_count: template.build_count,
            build_id: shown.id.clone(),
            build_status: views::build_status(shown.status),
            last_build_status: views::build_status(self.builds.first().unwrap_or(shown).status),
            cpu_count: shown.cpus,
            memory_mb: shown.memory_mib,
            disk_size_mb: shown.disk_mib,
            envd_version: ENVD_VERSION.into(),
            default_build: usual.map(|build| self.build_view(build)),
        }
    }

    fn page_of_builds(&self, paging: Paging, filter: &BuildFilter) -> Result<Page<Vec<Build>>> {
        let window = Window::of(paging)?;
        let matches = |wanted: &[String], own: &[&str]| {
            wanted.is_empty() || wanted.iter().any(|value| own.contains(&value.as_str()))
        };
        let is_wanted = |build: &&BuildRecord| {
            let is_later =
                |last: &Cursor| (build.created_at, &build.id) < (last.started_at, &last.id);
            window.after.as_ref().is_none_or(is_later)
                && matches(&filter.tags, &self.tags_of(build))
                && matches(&filter.statuses, &[views::build_status(build.status).as_str()])
        };
        Ok(window.page(
            &self.builds.iter().filter(is_wanted).collect::<Vec<_>>(),
            |build| Cursor { started_at: build.created_at, id: build.id.clone() },
            |build| self.build_view(build),
        ))
    }
}

async fn described(
    app: &Shared,
    team: &TeamId,
    after: Option<Cursor>,
    limit: u32,
) -> Result<Vec<Described>> {
    let mut found = Vec::new();
    for template in app.store.user_templates(team, after, limit).await? {
        found.push(Described::of(app, team, template).await?);
    }
    Ok(found)
}

pub async fn list_v1(app: Shared, Team(team): Team) -> Result<Json<Vec<Template>>> {
    Ok(Json(described(&app, &team, None, u32::MAX).await?.iter().map(Described::view).collect()))
}

pub async fn list_v2(
    app: Shared,
    Team(team): Team,
    Params(paging): Params<Paging>,
) -> Result<Page<Vec<Template>>> {
    let window = Window::of(paging)?;
    let found = described(&app, &team, window.after.clone(), window.wanted()).await?;
    Ok(window.page(
        &found,
        |it| Cursor { started_at: it.template.created_at, id: it.template.name.clone() },
        Described::view,
    ))
}

pub async fn stock(app: Shared, _: Team) -> Result<Json<Vec<Template>>> {
    let mut views = Vec::new();
    for stock in STOCK {
        views.push(Described::of_stock(&app, stock).await?.view());
    }
    Ok(Json(views))
}

pub async fn get_v1(
    app: Shared,
    Team(team): Team,
    Id(name): Id,
    Params(paging): Params<Paging>,
) -> Result<Page<TemplateWithBuilds>> {
    let found = Described::find(&app, &team, &name).await?;
    let page = found.page_of_builds(paging, &BuildFilter::default())?;
    Ok(page.map(|builds| TemplateWithBuilds { template: found.view(), builds }))
}

pub async fn get_v2(app: Shared, Team(team): Team, Id(name): Id) -> Result<Json<Template>> {
    Ok(Json(Described::find(&app, &team, &name).await?.view()))
}

pub async fn builds(
    app: Shared,
    Team(team): Team,
    Id(name): Id,
    Params(paging): Params<Paging>,
    Params(filter): Params<BuildFilter>,
) -> Result<Page<Vec<Build>>> {
    Described::find(&app, &team, &name).await?.page_of_builds(paging, &filter)
}

pub async fn alias(app: Shared, Team(team): Team, Id(text): Id) -> Result<Json<TemplateAlias>> {
    let name = Name::existing(&text)?;
    let filter = SnapshotFilter {
        name: Some(name.name.clone()),
        tag: name.tag.clone(),
        ..SnapshotFilter::default()
    };
    let mut public = false;
    if app.store.snapshots(&team, &filter, 1).await?.is_empty() {
        let Described { tags, stock, .. } = Described::find(&app, &team, &text).await?;
        if name.tag.as_ref().is_some_and(|tag| tags.iter().all(|it| it.tag != *tag)) {
            return Err(name.missing().into());
        }
        public = stock.is_some();
    }
    Ok(Json(TemplateAlias { public, template_id: name.name }))
}

/// The one thing that E2B can change is `public`, which stays false here.
pub async fn update(
    app: Shared,
    Team(team): Team,
    Id(name): Id,
    Object(body): Object<TemplateUpdate>,
) -> Result<Json<TemplateNames>> {
    refuse_unknown(&body.unknown, "")?;
    if body.public == Some(true) {
        return Err(ApiError::unsupported("the option public"));
    }
    let name = Name::existing(&name)?;
    let template =
        app.store.user_template(&team, &name.name).await?.ok_or_else(|| name.missing())?;
    Ok(Json(TemplateNames { names: vec![template.name] }))
}

pub async fn delete(app: Shared, Team(team): Team, Id(name): Id) -> Result<NoContent> {
    let name = Name::existing(&name)?;
    if name.tag.is_none() {
        app.builds.cancel(&team, Some(&name.name));
    }
    app.templates.delete_name(&team, &name).await?;
    Ok(Empty)
}

pub async fn prepare(app: Shared, Team(team): Team, Id(name): Id) -> Result<NoContent> {
    if app.images.is_image(&team, &name).await? {
        let image =
            sandboxd_builder::ImageName { team, name, login: None, stands_for_template: true };
        app.images.template(&image, Default::default(), Vec::new()).await?;
        return Ok(Empty);
    }
    let name = Name::existing(&name)?;
    app.templates.find(&team, &name).await?.ok_or_else(|| name.missing())?;
    Ok(Empty)
}
