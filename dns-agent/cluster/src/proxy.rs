//! Which proxy, if any, leads to an API server. The rules are kubectl's.

use std::net::IpAddr;

use http::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

#[derive(Clone, Default)]
pub struct ProxyRules {
    for_https: String,
    for_http: String,
    /// As in `NO_PROXY`.
    exceptions: String,
}

/// It does not quote the URL, which may hold a password.
#[derive(Debug, thiserror::Error)]
#[error(
    "cannot use the proxy that HTTPS_PROXY, HTTP_PROXY or the kubeconfig's `proxy-url` names. \
     Write http://HOST:PORT, https://HOST:PORT or socks5://HOST:PORT, with any USER:PASSWORD@ \
     percent-encoded"
)]
pub struct BadProxy;

impl ProxyRules {
    /// A kubeconfig's `proxy-url`, which has no exceptions.
    pub fn always(url: &str) -> Self {
        Self { for_https: url.to_owned(), for_http: url.to_owned(), exceptions: String::new() }
    }

    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Self {
        let read = |name: &str| {
            let values = [variable(name), variable(&name.to_lowercase())];
            values.into_iter().flatten().find(|value| !value.is_empty()).unwrap_or_default()
        };
        Self {
            for_https: read("HTTPS_PROXY"),
            for_http: read("HTTP_PROXY"),
            exceptions: read("NO_PROXY") + ",localhost,127.0.0.0/8,::1",
        }
    }

    pub fn proxy_for(&self, server: &Uri) -> Result<Option<Intercept>, BadProxy> {
        let is_https = server.scheme_str() == Some("https");
        let url = if is_https { &self.for_https } else { &self.for_http };
        // The matcher knows no ports, no `*.` before a domain, and no `*` for addresses.
        let port = format!(":{}", server.port_u16().unwrap_or(if is_https { 443 } else { 80 }));
        let exceptions = self.exceptions.split(',').map(str::trim).map(|entry| match entry {
            "*" => "*,0.0.0.0/0,::/0",
            _ if entry.parse::<IpAddr>().is_ok() => entry,
            _ => entry.strip_suffix(&port).unwrap_or(entry).trim_matches(['*', '[', ']']),
        });
        let exceptions = Vec::from_iter(exceptions).join(",");
        let find =
            |url: &str| Matcher::builder().all(url).no(&exceptions).build().intercept(server);
        let is_excepted = find("http://proxy").is_none();
        if url.is_empty() || is_excepted {
            return Ok(None);
        }
        // With a bare `/` or `@` in a password, a part of it would be taken for the host.
        let host = url.rsplit('@').next().unwrap_or_default();
        let is_usable = |proxy: &Intercept| {
            let authority = proxy.uri().authority().map_or("@", |authority| authority.as_str());
            host.contains(authority) && !proxy.uri().to_string().starts_with("socks4")
        };
        find(url).filter(is_usable).map(Some).ok_or(BadProxy)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy_for(server: &str, proxy: &str, exceptions: &str) -> Result<Option<String>, BadProxy> {
        let rules = ProxyRules::from_variables(|name| match name {
            "https_proxy" => Some(proxy.to_owned()),
            "NO_PROXY" => Some(exceptions.to_owned()),
            _ => None,
        });
        Ok(rules.proxy_for(&server.parse().unwrap())?.map(|proxy| proxy.uri().to_string()))
    }

    #[test]
    fn no_proxy_takes_the_forms_that_kubectl_does() {
        for (server, exceptions, is_direct) in [
            ("https://10.0.0.1:6443", "", false),
            ("https://10.0.0.1:6443", ",", false),
            ("https://10.0.0.1:6443", "*", true),
            ("https://10.0.0.1:6443", "a.example, 10.0.0.0/8", true),
            ("https://10.0.0.1:6443", "10.0.0.1:6443", true),
            ("https://10.0.0.1:6443", "10.0.0.1:443,10.0.0.11", false),
            ("https://[fd00::1]:6443", "[fd00::1]:6443", true),
            ("https://[fd00::1:443]", "fd00::1:443", true),
            ("https://api.corp.example", "corp.example:443", true),
            ("https://api.corp.example", "*.CORP.example", true),
            ("https://api.corp.example", "orp.example", false),
            ("https://127.0.0.1:6443", "", true),
            ("https://localhost:6443", "", true),
            ("http://10.0.0.1:8001", "", true),
        ] {
            let proxy = proxy_for(server, "user:secret@proxy:3128", exceptions).unwrap();
            let expected = Some("http://proxy:3128/").filter(|_| !is_direct);
            assert_eq!(proxy.as_deref(), expected, "{server} with {exceptions}");
        }
    }

    #[test]
    fn a_proxy_that_is_needed_and_unusable_is_an_error() {
        for proxy in ["ftp://proxy", "http://a b", "http://me:12/34@proxy", "http://me:a@b@proxy"] {
            assert!(proxy_for("https://10.0.0.1", proxy, "").is_err(), "{proxy}");
            assert_eq!(proxy_for("https://10.0.0.1", proxy, "10.0.0.1").unwrap(), None);
        }
    }
}
