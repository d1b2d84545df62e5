//! The ConfigMaps that CoreDNS's pods see as files.

use crate::model::ConfigData;

pub struct Mounts<'a> {
    /// The ConfigMap with the Corefile, in `/etc/coredns`.
    pub main: &'a ConfigData,
    /// `coredns-custom`, in `/etc/coredns/custom`. It is empty if there is no such ConfigMap, and
    /// `None` if the agent may not read it.
    pub custom: Option<&'a ConfigData>,
}

impl<'a> Mounts<'a> {
    /// The name and text of each file that matches a path. `None` if the agent cannot see it.
    pub(super) fn files(&self, path: &str) -> Option<Vec<(&'a str, &'a str)>> {
        let (folder, file) = path.rsplit_once('/').unwrap_or(("", path));
        let data = match folder.trim_start_matches("/etc/coredns").trim_matches(['.', '/']) {
            "" => self.main,
            "custom" => self.custom?,
            _ => return None,
        };
        let pattern = glob::Pattern::new(file).ok()?;
        let matching = data.iter().filter(|(name, _)| pattern.matches(name));
        let files = Vec::from_iter(matching.map(|(name, text)| (name.as_str(), text.as_str())));
        (!files.is_empty() || file.contains('*')).then_some(files)
    }

    /// Changes whenever the text of a file does.
    pub fn checksum(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        for text in self.main.values().chain(self.custom.into_iter().flat_map(ConfigData::values)) {
            hasher.update(text.as_bytes());
        }
        hasher.finalize()
    }
}
