//! Draws a Corefile, and the queries that are asked under it.

use hickory_proto::{
    op::Message,
    rr::RecordType::{self, A, AAAA, MX, PTR, SRV, TXT},
};
use rand::{RngExt, seq::SliceRandom};
use reflex_lab::client::{query, with_edns};

use super::upstream::KINDS;
use crate::draw::Draw;

/// In these lists, `;` ends a line. What begins with `+` needs a current CoreDNS.
const OPTIONS: &[&str] = &[
    "",
    "ttl 30",
    "ttl 2",
    "pods insecure",
    "endpoint_pod_names",
    "namespaces other kube-system",
    "ignore empty_service",
    "fallthrough old.svc.cluster.local",
];
const CACHES: &[&str] = &[
    "",
    "cache",
    "cache 30",
    "cache 3",
    "cache 30 cluster.local",
    "cache 30 {; denial 100 2; }",
    "cache 30 {; success 100 20 10; }",
    "+cache 30 {; disable success cluster.local; disable denial cluster.local; }",
    "+cache 30 {; disable success example; }",
    "+cache 3 {; keepttl; }",
];
const ORDERS: &[&str] =
    &["", "loadbalance", "loadbalance", "+loadbalance {; prefer 198.19.0.2/32 10.200.1.0/24; }"];
const RULES: &[&str] = &[
    "any",
    "local",
    "minimal",
    "bufsize 1400",
    "dns64",
    "acl {; block type AXFR; }",
    "acl fleet.test {; block net 10.244.0.1/32; }",
    "acl {; block type TXT net 10.244.0.0/16; }",
    "template ANY AAAA {; rcode NOERROR; }",
    "hosts {; 10.9.9.9 *.old.svc.cluster.local gone.shop.svc.cluster.local; fallthrough; }",
    "rewrite stop type AAAA A",
    "rewrite name regex (.*)\\.old\\.svc\\.cluster\\.local svc-1.shop.svc.cluster.local",
    "rewrite ttl exact svc-0.shop.svc.cluster.local 9",
    "+header {; response set ra; }",
];
const CLUSTER_QUESTIONS: &[(&str, RecordType)] = &[
    ("svc-0.shop.svc", A),
    ("svc-0.shop.svc", AAAA),
    ("_http._tcp.svc-0.shop.svc", SRV),
    ("gone.shop.svc", A),
    ("gone.shop.svc", AAAA),
    ("localhost.shop.svc", A),
    ("x.old.svc", A),
    ("shop.svc", A),
    ("few.shop.svc", A),
    ("few.shop.svc", SRV),
    ("10-200-0-7.few.shop.svc", A),
    ("wide.shop.svc", A),
    ("wide.shop.svc", SRV),
    ("w7.wide.shop.svc", A),
    ("pay.shop.svc", A),
    ("fleet.shop.svc", A),
    ("10-1-2-3.shop.pod", A),
    ("dns-version", TXT),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flag {
    AuthenticData,
    CheckingDisabled,
    DnssecOk,
    NoRecursion,
}

#[derive(Debug)]
pub struct Case {
    /// In an outside name, `--0` becomes `--1` for the pod that the agent serves.
    pub name: String,
    pub qtype: RecordType,
    pub edns_size: Option<u16>,
    pub flag: Option<Flag>,
    pub is_tcp: bool,
}

impl Case {
    pub fn query(&self, side: usize) -> Message {
        let plain = query(&self.name.replace("--0", &format!("--{side}")), self.qtype);
        let mut query = self.edns_size.into_iter().fold(plain, with_edns);
        query.metadata.authentic_data = self.flag == Some(Flag::AuthenticData);
        query.metadata.checking_disabled = self.flag == Some(Flag::CheckingDisabled);
        query.metadata.recursion_desired = self.flag != Some(Flag::NoRecursion);
        if let Some(edns) = &mut query.edns {
            edns.set_dnssec_ok(self.flag == Some(Flag::DnssecOk));
        }
        query
    }

    pub fn is_outside(&self) -> bool {
        self.name.contains("--0")
    }
}

impl Draw {
    /// `KUBECONFIG` and `UPSTREAM` are left for the caller to fill in.
    pub fn corefile(&mut self, is_current: bool) -> String {
        let mut lines = |choices: &[&'static str]| {
            let text = self.one_of(choices);
            text.strip_prefix('+').map_or(text, |rest| if is_current { rest } else { "" })
        };
        let option = lines(OPTIONS);
        let forwarding =
            [(); 2].map(|()| format!("forward . UPSTREAM; {}; {}", lines(CACHES), lines(ORDERS)));
        let [first, second] = [(); 2].map(|()| lines(RULES));
        let plugin = |rule: &'static str| rule.split(' ').next();
        let second = if plugin(first) == plugin(second) { "" } else { second };
        let [root, fleet] = forwarding;
        let fleet =
            if self.0.random() { format!("fleet.test:53 {{; {fleet}; }}") } else { String::new() };
        let zone = format!(
            "kubernetes cluster.local in-addr.arpa {{; KUBECONFIG; fallthrough in-addr.arpa; {option}; }}"
        );
        format!(".:53 {{; {zone}; {root}; {first}; {second}; }}; {fleet}").replace("; ", "\n")
    }

    pub fn cases(&mut self, count: usize) -> Vec<Case> {
        let in_zone = CLUSTER_QUESTIONS
            .iter()
            .map(|(front, qtype)| (format!("{front}.cluster.local"), *qtype));
        let mut questions =
            Vec::from_iter(in_zone.chain([("0.16.96.10.in-addr.arpa".into(), PTR)]));
        for (number, &(kind, qtype)) in
            KINDS.iter().cycle().take(count - questions.len()).enumerate()
        {
            let ttl = self.one_of(&[2, 60, 100_000]);
            let zone = self.one_of(&["example", "fleet.test"]);
            let qtype = self.one_of(&[qtype, qtype, qtype, qtype, AAAA, MX]);
            questions.push((format!("{kind}-{ttl}-{number}--0.{zone}"), qtype));
        }
        questions.shuffle(&mut self.0);
        questions.into_iter().map(|(name, qtype)| self.case(name, qtype)).collect()
    }

    fn case(&mut self, mut name: String, qtype: RecordType) -> Case {
        use Flag::*;
        if self.0.random_ratio(1, 4) {
            let spell =
                |letter: char| if self.0.random() { letter.to_ascii_uppercase() } else { letter };
            name = name.chars().map(spell).collect();
        }
        let edns_size = self.one_of(&[None, None, Some(512), Some(1232), Some(4096), Some(8192)]);
        let flag =
            self.one_of(&[AuthenticData, AuthenticData, CheckingDisabled, DnssecOk, NoRecursion]);
        let flag = self.0.random_ratio(1, 3).then_some(flag);
        Case { name, qtype, edns_size, flag, is_tcp: self.0.random_ratio(1, 5) }
    }
}
