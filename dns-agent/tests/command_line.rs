//! Flags, their variables, and what is said about bad ones.

use dns_agent::{
    cli::{CommandLine, RunFlags},
    config::{Config, UpstreamSettings},
};

fn parse(flags: &str) -> Result<Config, String> {
    let words = ["dns-agent", "run"].into_iter().chain(flags.split_whitespace());
    let parsed = CommandLine::from_words(words).map_err(|error| error.to_string())?;
    if let CommandLine::Run(flags) = parsed {
        Ok(flags.into_config())
    } else {
        panic!("{parsed:?}")
    }
}

#[test]
fn servers_are_read_with_and_without_ports() {
    let config = parse(
        "--upstream 192.0.2.1,192.0.2.2:5353 --upstream 2001:db8::1:53 --stub-zone \
         Corp.Example.=[2001:db8::2]:54,[2001:db8::3],TCP://2001:db8::4 --stub-zone \
         b.example=tls://192.0.2.3#dns.example",
    )
    .unwrap();
    let UpstreamSettings::Listed(upstreams) = &config.upstreams else { panic!("{config:?}") };
    let (zone, of_zone) = &config.routes.stub_zones[0];
    let servers = upstreams
        .iter()
        .chain(of_zone)
        .chain(&config.routes.stub_zones[1].1)
        .map(ToString::to_string);
    assert_eq!(
        Vec::from_iter(servers),
        [
            "192.0.2.1:53",
            "192.0.2.2:5353",
            "[2001:db8::1:53]:53",
            "[2001:db8::2]:54",
            "[2001:db8::3]:53",
            "tcp://[2001:db8::4]:53",
            "tls://192.0.2.3:853#dns.example"
        ]
    );
    assert_eq!(zone.as_str(), "corp.example.");
}

#[test]
fn a_bad_flag_is_named_with_its_fix() {
    for (flags, expected) in [
        ("--upstream dns.example", "write an IP address"),
        ("--upstream 0.0.0.0", "write an IP address"),
        ("--upstream https://192.0.2.1", "tcp://IP[:PORT] or tls://"),
        ("--upstream tls://192.0.2.1", "add the name in its certificate"),
        ("--upstream tls://192.0.2.1#a..b", "write the name in its certificate"),
        ("--upstream tls://dns.example#dns.example", "write an IP address"),
        ("--stub-zone a.example=tls://192.0.2.1#a,tcp://192.0.2.2", "fall back to plain"),
        ("--upstream tls://192.0.2.1#a --misses steer", "past the tls:// upstream"),
        ("--listen 53", "write an IP address and a port"),
        ("--allow-from 10.0.0.0/33", "write a network"),
        ("--stub-zone corp.example", "write a zone and its servers"),
        ("--nxdomain .", "the root covers every name"),
        ("--nxdomain *.ads.example", "leave the `*.` out"),
        ("--nxdomain cluster.local", "the cluster's own zone"),
        ("--nxdomain a.example --stub-zone a.example=192.0.2.1", "given twice"),
        ("--dns-service kube-dns", "write NAMESPACE/NAME"),
        ("--api-server 10.0.0.1:6443", "write a URL"),
        ("--listen 127.0.0.1:53 --upstream 127.0.0.1", "queries would loop"),
        ("--nic none --nic eth0", "one or the other"),
        ("--manifests a --kubeconfig b", "cannot be used with"),
        ("--log verbose", "write error, warn, info or debug"),
    ] {
        let error = parse(flags).unwrap_err();
        assert!(error.contains(expected), "{flags}: {error}");
    }
}

#[test]
fn every_flag_has_its_variable_and_is_in_the_manual() {
    let help = parse("--help").unwrap_err();
    let manual = include_str!("../../docs/configuration.md");
    let run = <RunFlags as clap::Args>::augment_args(clap::Command::default());
    let listed = manual.lines().filter(|line| line.starts_with("| `--"));
    assert_eq!(listed.count(), run.get_arguments().count());
    for flag in run.get_arguments() {
        let name = flag.get_long().unwrap();
        assert!(
            help.contains(&format!("REFLEX_{}=", name.to_uppercase().replace('-', "_"))),
            "{name}"
        );
        let is_its_row = |line: &&str| line.split(['`', ' ']).nth(2) == Some(&format!("--{name}"));
        let row = manual
            .lines()
            .find(is_its_row)
            .unwrap_or_else(|| panic!("--{name} is not in the manual"));
        let default = row.rsplit(" |").nth(1).unwrap();
        for value in flag.get_default_values() {
            assert!(default.contains(value.to_str().unwrap()), "the default of --{name}");
        }
    }
}

#[test]
fn a_bad_word_for_another_command_is_named_with_its_fix() {
    for (words, expected) in [
        ("explain a..b", "is not a domain name"),
        ("explain web AXFR", "write a type of record"),
        ("explain web é", "write a type of record"),
        ("explain web --pod web-0", "write NAMESPACE/NAME"),
        ("trace --rcode 404", "write one of NOERROR"),
        ("trace --pod Shop/", "a namespace or an IP address"),
        ("trace --slower-than 100", "with its unit, such as 100ms"),
        ("trace --slower-than=-1s", "with its unit, such as 100ms"),
        ("top --pod Shop/", "a namespace or an IP address"),
        ("top --sort names", "queries, failures, latency"),
        ("doctor --timeout 9999h", "up to an hour"),
        ("doctor --nic none --nic eth0", "one or the other"),
    ] {
        let error =
            CommandLine::from_words(["dns-agent"].into_iter().chain(words.split(' '))).unwrap_err();
        assert!(error.to_string().contains(expected), "{words}: {error}");
    }
}

#[test]
fn an_address_of_either_family_may_be_bracketed() {
    let listen = parse("--listen [10.0.0.1]:53,[fd00::1]:53").unwrap().sockets.listen;
    assert_eq!(
        Vec::from_iter(listen.iter().map(ToString::to_string)),
        ["10.0.0.1:53", "[fd00::1]:53"]
    );
}
