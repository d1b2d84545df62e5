//! `resolv.conf` as real nodes have it.

use reflex_core::resolv_conf::ResolvConf;

fn parse(text: &str) -> ResolvConf {
    ResolvConf::parse(text, |scope| {
        [("eth0", 7), ("2", 2)].iter().find(|known| known.0 == scope).map(|known| known.1)
    })
}

fn fixture(name: &str) -> ResolvConf {
    parse(&crate::builders::fixture(&format!("resolv/{name}.conf")))
}

fn servers(conf: &ResolvConf) -> String {
    Vec::from_iter(conf.servers.iter().map(ToString::to_string)).join(" ")
}

#[test]
fn each_file_gives_its_servers_in_order() {
    for (name, expected, warnings) in [
        ("systemd-stub", "127.0.0.53:53", 0),
        ("crlf", "192.0.2.53:53 192.0.2.54:53", 0),
        ("trailing-comments", "192.0.2.53:53 192.0.2.54:53", 0),
        ("unknown-options", "192.0.2.53:53 192.0.2.54:53", 0),
        ("ipv6-zone", "[fe80::53%7]:53 [fe80::54%2]:53 [2001:db8::53]:53", 0),
        ("search-dot", "192.0.2.53:53", 0),
        ("five-servers", "192.0.2.53:53 192.0.2.54:53 [2001:db8::53]:53", 2),
        ("no-server", "", 0),
        ("tabs-upper-case", "192.0.2.53:53 [2001:db8::ab]:53", 0),
    ] {
        let conf = fixture(name);
        assert_eq!((servers(&conf).as_str(), conf.warnings.len()), (expected, warnings), "{name}");
    }
}

#[test]
fn a_server_that_cannot_be_used_is_skipped_with_its_line() {
    let conf = parse("nameserver fe80::1%wlan0\nnameserver dns.example\nnameserver 192.0.2.53\n");
    assert_eq!(servers(&conf), "192.0.2.53:53");
    assert!(
        conf.warnings[0].starts_with("line 1") && conf.warnings[0].ends_with("no such interface")
    );
    assert!(
        conf.warnings[1].starts_with("line 2") && conf.warnings[1].ends_with("not an IP address")
    );
}

#[test]
fn systemds_stub_gives_way_to_its_own_servers_if_there_are_any() {
    for (real, expected) in [
        (Some("crlf"), "192.0.2.53:53 192.0.2.54:53"),
        (Some("no-server"), "127.0.0.53:53"),
        (None, "127.0.0.53:53"),
    ] {
        let mut conf = fixture("systemd-stub");
        conf.bypass_stub(|| real.map(fixture));
        assert_eq!(servers(&conf), expected);
    }
}
