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
    // An object that may no longer be read may have changed, so it can only hold serving back.
    let read = |kind, key| {
        let mode = set_by(store.get(kind, key)?)?;
        (mode != Ok(Mode::Serve) || !store.is_unavailable(kind)).then_some(mode)
    };
    let node = Key::new("", &settings.node);
    let config_map = read(WatchKind::ModeOverride, &settings.mode_config_map);
    [(config_map, ModeSource::ConfigMap), (read(WatchKind::Node, &node), ModeSource::Label)]
        .into_iter()
        .find_map(|(mode, source)| Some((mode?, source)))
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
