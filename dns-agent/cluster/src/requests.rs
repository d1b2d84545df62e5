//! The three requests that the agent makes: a probe, a list and a watch.

use std::time::Instant;

use kube::core::Status;
use reflex_core::model::{Object, WatchKind};
use serde::Deserialize;
use tokio::time::timeout;

use crate::{
    client::{Client, Error, RESPONSE_TIMEOUT, Response},
    evidence::Probe,
    raw,
    splitter::{Malformed, Part, Shape},
    target::Selection,
};

const JSON: &str = "application/json";
const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
/// The server's cache ignores this, and sends everything at once.
const PAGE_SIZE: &str = "500";

fn needs_only_metadata(kind: WatchKind) -> bool {
    matches!(kind, WatchKind::Namespaces | WatchKind::ApiGroups | WatchKind::Node)
}

fn path(selection: &Selection, parameters: &[(&str, &str)]) -> String {
    let selectors = [("labelSelector", &selection.labels), ("fieldSelector", &selection.fields)];
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(parameters)
        .extend_pairs(selectors.iter().filter_map(|(name, value)| Some((name, value.as_ref()?))))
        .finish();
    format!("{}?{query}", selection.path)
}

/// The object and its resource version, if the part is an object that has a name.
fn read_object(kind: WatchKind, part: &Part) -> Option<(Object, String)> {
    match part {
        Part::Object(json) => raw::read(kind, json),
        Part::Oversized(start) => raw::read_start(kind, start),
        Part::Head(_) | Part::End(_) => None,
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListMetadata {
    pub resource_version: String,
    /// Empty on the last page.
    pub r#continue: String,
    remaining_item_count: Option<usize>,
}

fn read_metadata(json: &[u8]) -> Result<ListMetadata, Error> {
    #[derive(Deserialize)]
    struct Envelope {
        metadata: ListMetadata,
    }
    Ok(serde_json::from_slice::<Envelope>(json)?.metadata)
}

/// Lists at most one object. A list that names no resource version is answered only after the server
/// has heard from etcd.
pub async fn probe(client: &Client, selection: &Selection) -> Result<Probe, Error> {
    let sent_at = Instant::now();
    let path = path(selection, &[("limit", "1")]);
    let mut response = client.get(&path, METADATA_LIST, Shape::List).await?;
    let mut items = 0;
    let mut metadata = None;
    while let Some(part) = timeout(RESPONSE_TIMEOUT, response.next()).await?? {
        match part {
            Part::Head(_) => {}
            Part::Object(_) | Part::Oversized(_) => items += 1,
            Part::End(json) => metadata = Some(read_metadata(&json)?),
        }
    }
    let metadata = metadata.ok_or(Malformed)?;
    let others = metadata.remaining_item_count.or(metadata.r#continue.is_empty().then_some(0));
    Ok(Probe {
        sent_at,
        answered_at: Instant::now(),
        version: metadata.resource_version,
        count: others.filter(|_| selection.is_whole_kind()).map(|others| items + others),
    })
}

/// Where a page of a list comes from.
pub enum ListFrom {
    Cache,
    Etcd,
    Continuation(String),
}

pub enum Listed {
    /// The resource version, if the server gives it ahead of the objects.
    Version(String),
    Object(Option<Object>),
    End(ListMetadata),
}

pub struct Page(WatchKind, Response);

impl Page {
    pub async fn open(
        client: &Client,
        kind: WatchKind,
        selection: &Selection,
        from: &ListFrom,
    ) -> Result<Self, Error> {
        let mut parameters = vec![("limit", PAGE_SIZE)];
        parameters.extend(match from {
            ListFrom::Cache => Some(("resourceVersion", "0")),
            ListFrom::Etcd => None,
            ListFrom::Continuation(token) => Some(("continue", token.as_str())),
        });
        let accept = if needs_only_metadata(kind) { METADATA_LIST } else { JSON };
        Ok(Self(kind, client.get(&path(selection, &parameters), accept, Shape::List).await?))
    }

    pub async fn next(&mut self) -> Result<Listed, Error> {
        let part = timeout(RESPONSE_TIMEOUT, self.1.next()).await??.ok_or(Malformed)?;
        Ok(match part {
            Part::Head(json) => {
                Listed::Version(read_metadata(&json).unwrap_or_default().resource_version)
            }
            Part::End(json) => {
                // A response that is dropped before its end would be reset.
                timeout(RESPONSE_TIMEOUT, self.1.next()).await??;
                Listed::End(read_metadata(&json)?)
            }
            object => Listed::Object(read_object(self.0, &object).map(|(object, _)| object)),
        })
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum EventType {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

pub struct Event {
    pub r#type: EventType,
    pub object: Option<Object>,
    /// Empty if it could not be read.
    pub version: String,
}

pub struct Events {
    kind: WatchKind,
    response: Response,
    /// The object of the event that is arriving.
    object: Option<Part>,
}

impl Events {
    pub async fn open(
        client: &Client,
        kind: WatchKind,
        selection: &Selection,
        version: &str,
        seconds: u64,
    ) -> Result<Self, Error> {
        let parameters = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", version),
            ("timeoutSeconds", &seconds.to_string()),
        ];
        let accept = if needs_only_metadata(kind) { METADATA } else { JSON };
        let response = client.get(&path(selection, &parameters), accept, Shape::Events).await?;
        Ok(Self { kind, response, object: None })
    }

    /// `None` at the end. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Option<Event>, Error> {
        #[derive(Deserialize)]
        struct Envelope {
            r#type: EventType,
        }
        let Envelope { r#type } = loop {
            match self.response.next().await? {
                None => return Ok(None),
                Some(Part::End(json)) => break serde_json::from_slice(&json)?,
                object => self.object = object,
            }
        };
        let (object, version) = match (r#type, self.object.take().ok_or(Malformed)?) {
            (EventType::Error, Part::Object(json)) => {
                return Err(Error::from_status(serde_json::from_slice::<Status>(&json)?, None));
            }
            (EventType::Bookmark, Part::Object(json)) => {
                (None, Some(read_metadata(&json)?.resource_version))
            }
            (_, part) => read_object(self.kind, &part).unzip(),
        };
        Ok(Some(Event { r#type, object, version: version.unwrap_or_default() }))
    }
}
