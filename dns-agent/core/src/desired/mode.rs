//! The mode in force on this node, and where it was set.

use strum::IntoStaticStr;

use super::settings::{ClusterSettings, Mode};
use crate::model::{Key, Object, Store, WatchKind};

/// Each overrides those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ModeSource {
    #[default]
    Flag,
    /// The Node's label `reflex.dns/mode`.
    Label,
    ConfigMap,
}

impl ModeSource {
    pub fn label(self) -> &'static str {
        self.into()
    }
}

/// The mode is an error, with the value that was set, if that value is no mode.
pub(super) fn find(
    store: &Store,
    settings: &ClusterSettings,
) -> (Result<Mode, String>, ModeSource) {
    let config_map = store.get(WatchKind::ModeOverride, &settings.mode_config_map);
    let node = store.get(WatchKind::Node, &Key::new("", &settings.node));
    [(config_map, ModeSource::ConfigMap), (node, ModeSource::Label)]
        .into_iter()
        .find_map(|(object, source)| Some((set_by(object?)?, source)))
        .unwrap_or((Ok(settings.mode), ModeSource::Flag))
}

fn set_by(object: &Object) -> Option<Result<Mode, String>> {
    let word = match object {
        Object::ConfigMap(map) => map.data.get("mode")?,
        Object::Node(node) => node.mode.as_ref()?,
        _ => return Some(Err("(too large to read)".to_owned())),
    };
    match word.trim() {
        "" => None,
        // YAML 1.1 reads a bare `off` as a boolean.
        "false" => Some(Ok(Mode::Off)),
        word => Some(word.parse().map_err(|_| word.to_owned())),
    }
}
