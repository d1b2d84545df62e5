//! Reads the values of flags. Each error says how to write one.

use std::{
    net::{IpAddr, SocketAddr},
    str::FromStr,
    time::Duration,
};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use hickory_proto::rr::RecordType;
use http::Uri;
use ipnet::IpNet;
use jiff::SignedDuration;
use reflex_core::{
    model::Key,
    upstream::{Transport, Upstream},
    wire::{Name, text::RCODES},
};
use strum::VariantNames;
use tokio_rustls::rustls::pki_types::ServerName;
use tracing_subscriber::EnvFilter;

/// The name of a variant. `--help` and the error list them all.
pub fn one_of<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|word| word.parse())
}

pub fn address(text: &str) -> Result<IpAddr, &'static str> {
    let address = text
        .trim()
        .parse()
        .ok()
        .filter(|address: &IpAddr| !address.is_unspecified() && !address.is_multicast());
    address
        .map(|address| address.to_canonical())
        .ok_or("write one host's IP address, such as 10.96.0.10")
}

pub fn socket(text: &str) -> Result<SocketAddr, &'static str> {
    // The chart cannot know the family of a node's address, so it puts brackets around IPv4 too.
    let unbracketed = || text.trim().replace(['[', ']'], "").parse().map(SocketAddr::V4);
    text.trim()
        .parse()
        .or_else(|_| unbracketed())
        .map_err(|_| "write an IP address and a port, such as 127.0.0.1:53 or [::]:53")
}

pub fn network(text: &str) -> Result<IpNet, &'static str> {
    let network = text.trim().parse().or_else(|_| address(text).map(IpNet::from));
    network
        .map(|network| network.trunc())
        .map_err(|_| "write a network, such as 10.0.0.0/8 or fd00::/8")
}

pub fn zone(text: &str) -> Result<Name, String> {
    let name = text.trim().parse::<Name>().map_err(|error| error.to_string())?;
    if name == Name::default() {
        return Err("the root covers every name: name a zone, such as corp.example, or use \
                    --upstream"
            .to_owned());
    }
    if name.as_str().contains('*') {
        return Err("a zone includes the names below it: leave the `*.` out".to_owned());
    }
    Ok(name)
}

pub fn cluster_domain(text: &str) -> Result<Name, String> {
    let name = zone(text)?;
    name.under("kubernetes.default.svc")
        .ok_or("this leaves no room for a Service's name: use a shorter domain")?;
    Ok(name)
}

pub fn server(text: &str) -> Result<Upstream, &'static str> {
    let server = Upstream::from_flag(text)?;
    match server.transport {
        Transport::Tls { name } if ServerName::try_from(name).is_err() => {
            Err("after #, write the name in its certificate, such as dns.example")
        }
        _ => Ok(server),
    }
}

pub fn stub_zone(text: &str) -> Result<(Name, Vec<Upstream>), String> {
    let (name, servers) = text
        .split_once('=')
        .ok_or("write a zone and its servers, such as corp.example=10.50.0.2,10.50.0.3")?;
    Ok((zone(name)?, servers.split(',').map(server).collect::<Result<_, _>>()?))
}

pub fn object(text: &str) -> Result<Key, &'static str> {
    let is_label = |text: &str| {
        text.parse::<Name>().is_ok_and(|name| name.labels().eq([text]) && !text.contains('*'))
    };
    let parts = text
        .trim()
        .split_once('/')
        .filter(|(namespace, name)| is_label(namespace) && is_label(name));
    parts
        .map(|(namespace, name)| Key::new(namespace, name))
        .ok_or("write NAMESPACE/NAME, such as kube-system/kube-dns")
}

/// A Pod's name may have dots, and be longer than a label.
pub fn pod(text: &str) -> Result<Key, &'static str> {
    let is_name = |text: &str| {
        !text.is_empty()
            && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'))
    };
    let parts =
        text.trim().split_once('/').filter(|(namespace, name)| is_name(namespace) && is_name(name));
    parts
        .map(|(namespace, name)| Key::new(namespace, name))
        .ok_or("write NAMESPACE/NAME, such as shop/web-0")
}

pub fn sender(text: &str) -> Result<String, &'static str> {
    let is_valid =
        pod(text).is_ok() || pod(&format!("{text}/any")).is_ok() || address(text).is_ok();
    is_valid
        .then(|| text.trim().to_owned())
        .ok_or("write NAMESPACE/NAME, a namespace or an IP address")
}

/// A name or an address, as it was written: a final dot matters.
pub fn lookup(text: &str) -> Result<String, String> {
    let text = text.trim();
    match text.parse::<Name>() {
        Err(error) if text.parse::<IpAddr>().is_err() => Err(error.to_string()),
        _ => Ok(text.to_owned()),
    }
}

/// An address stands for its reverse name.
pub fn flushed_name(text: &str) -> Result<Name, String> {
    match text.trim() {
        text if text.contains('*') => {
            Err("to flush the names below a zone, write --zone ZONE with no `*`".to_owned())
        }
        text => (address(text).map(Name::reverse_of))
            .or_else(|_| text.parse::<Name>().map_err(|error| error.to_string())),
    }
}

pub fn record_type(text: &str) -> Result<RecordType, &'static str> {
    let text = text.trim().to_uppercase();
    let number = text.trim_start_matches("TYPE").parse::<u16>().map(RecordType::from);
    let qtype = number.ok().or_else(|| {
        text.chars()
            .all(|character| character.is_ascii_alphanumeric())
            .then(|| text.parse().ok())?
    });
    qtype
        .filter(|&qtype| dns_common::wire::is_lookup(qtype.into()))
        .ok_or("write a type of record, such as A, AAAA, SRV or TYPE65")
}

pub fn rcode(text: &str) -> Result<String, String> {
    let known = RCODES.into_iter().find(|code| code.eq_ignore_ascii_case(text.trim()));
    known.map(str::to_owned).ok_or_else(|| format!("write one of {}", RCODES.join(", ")))
}

pub fn url(text: &str) -> Result<Uri, &'static str> {
    let is_web = |url: &Uri| matches!(url.scheme_str(), Some("https" | "http"));
    text.trim().parse().ok().filter(is_web).ok_or("write a URL, such as https://10.0.0.1:6443")
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text
        .trim()
        .trim_end_matches('s')
        .parse()
        .ok()
        .filter(|seconds| (0.0..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("write a number of seconds from 0 to 3600")
}

/// A bare number is refused, since one person means seconds by it and another milliseconds.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let parsed = text.trim().parse::<SignedDuration>().ok().and_then(|it| it.try_into().ok());
    (parsed.filter(|it| *it <= Duration::from_secs(3600)))
        .ok_or("write a time of up to an hour with its unit, such as 100ms or 2s")
}

pub fn log_filter(text: &str) -> Result<String, &'static str> {
    // A misspelt level would be taken for a module's name, and silence everything.
    let is_directive = |part: &str| {
        part.contains('=') || part.parse::<tracing::level_filters::LevelFilter>().is_ok()
    };
    let is_valid = text.split(',').all(is_directive) && EnvFilter::try_new(text).is_ok();
    is_valid
        .then(|| text.to_owned())
        .ok_or("write error, warn, info or debug, or a filter such as info,dns_agent=debug")
}
