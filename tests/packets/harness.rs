//! The datapath, loaded and filled as the agent does it.

use std::{net::IpAddr, time::Duration};

use aya::programs::{TestRun, TestRunOptions};
use dns_common::{
    maps::PUNT_HEADER_LEN,
    shortcut::MAY_SHORTCUT,
    verdict::{Hook, Outcome, Verdict},
};
use hickory_proto::op::Message;
use reflex_core::{
    ip_set::IpSet,
    records::Capacity,
    resolver::{Effect, Resolver},
    routes::Freshness,
    wire::{
        Answer, Query,
        frame::{self, Datagram, FrameAddress},
    },
    zone::WatchedEndpoints,
};
use reflex_kernel::Datapath;
use reflex_lab::{
    cases,
    node::{DNS, DNS6},
};

/// `BPF_PROG_TEST_RUN` presents each frame as arriving on the loopback interface.
pub const IFINDEX: u32 = 1;
pub const LONG_LEASE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn pod(self) -> FrameAddress {
        let address: IpAddr =
            if self == Self::V4 { "10.244.0.2" } else { "fd00:244::2" }.parse().unwrap();
        FrameAddress { mac: [2, 0, 0, 0, 0, 2], socket: (address, 40000).into() }
    }

    pub fn service(self) -> FrameAddress {
        FrameAddress {
            mac: [2, 0, 0, 0, 0, 1],
            socket: (if self == Self::V4 { DNS } else { DNS6 }, 53).into(),
        }
    }

    pub fn frame(self, message: &[u8]) -> Vec<u8> {
        frame::build(self.pod(), self.service(), 64, message).unwrap()
    }

    pub fn query(self, query: &Message) -> Vec<u8> {
        self.frame(&query.to_vec().unwrap())
    }
}

pub fn hooks_and_families() -> impl Iterator<Item = (Hook, Family)> {
    Hook::ALL.into_iter().flat_map(|hook| Family::BOTH.map(|family| (hook, family)))
}

pub struct Harness {
    pub datapath: Datapath,
    pub resolver: Resolver<()>,
    counts: Vec<u64>,
}

pub struct ProgramOutput {
    /// `None` if the frame was not counted as DNS.
    pub outcome: Option<Outcome>,
    pub frame: Vec<u8>,
    /// It was punted as the first query of a search.
    pub may_shortcut: bool,
}

impl ProgramOutput {
    pub fn message(&self) -> Message {
        Message::from_vec(&Datagram::parse(&self.frame).unwrap().payload).unwrap()
    }
}

impl Harness {
    /// Loads the datapath with the objects of `cases/cluster.yaml`.
    pub fn new() -> Self {
        Self::with_capacity(Capacity::default())
    }

    pub fn with_capacity(capacity: Capacity) -> Self {
        // This also moves the thread into a network namespace of its own.
        reflex_lab::scratch::create_scratch_folder();
        let (resolver, scopes) = cases::build_resolver(WatchedEndpoints::Headless);
        let mut datapath = Datapath::load(7, capacity).unwrap();
        let Datapath { lease, records, permissions, .. } = &mut datapath;
        let allowed = ["10.0.0.0/8", "fd00::/8"].map(|network| network.parse().unwrap());
        permissions.set_served(&[(&[DNS, DNS6], dns_common::maps::SERVED_SERVICE)]).unwrap();
        permissions.set_allowed_hosts(&IpSet::of(&allowed), &[]).unwrap();
        lease.renew(LONG_LEASE).unwrap();
        permissions.set_link(IFINDEX, 1500, true).unwrap();
        Family::BOTH.into_iter().for_each(|family| {
            permissions.allow(IFINDEX, family.pod().socket.ip(), false).unwrap()
        });
        records.invalidate(scopes);
        records.sync(resolver.routes(), usize::MAX).unwrap();
        Self { datapath, resolver, counts: vec![0; dns_common::verdict::COUNTERS] }
    }

    pub fn set_freshness(&mut self, freshness: Freshness) {
        self.resolver.set_freshness(freshness);
        self.sync_records();
    }

    pub fn sync_records(&mut self) {
        self.datapath.records.sync(self.resolver.routes(), usize::MAX).unwrap();
    }

    /// Returns the program's action and the frame that it leaves.
    pub fn execute(&mut self, program: &'static str, frame: &[u8]) -> Option<(i32, Vec<u8>)> {
        let mut out = vec![0; 4096];
        let options =
            TestRunOptions { data_in: Some(frame), data_out: Some(&mut out), ..Default::default() };
        let programs = &mut self.datapath.programs;
        let result = if program == "reflex_nic" {
            programs.xdp().unwrap().test_run(options)
        } else {
            programs.tc(program).unwrap().test_run(options)
        };
        let result = result.ok()?;
        out.truncate(result.data_size_out as usize);
        Some((result.return_value as i32, out))
    }

    #[track_caller]
    pub fn run(&mut self, hook: Hook, frame: &[u8]) -> ProgramOutput {
        self.try_run(hook, frame).expect("the kernel takes the frame")
    }

    /// Runs a frame, and asserts that the action, the counters and the punt ring agree, and that a
    /// pass changes no byte. Returns `None` if the frame is too short for the kernel to run.
    #[track_caller]
    pub fn try_run(&mut self, hook: Hook, frame: &[u8]) -> Option<ProgramOutput> {
        let (program, [pass, consume, send]) = match hook {
            Hook::Pod => ("reflex_pod", [-1, 2, 7]),
            Hook::NicTc => ("reflex_nic_tc", [-1, 2, 7]),
            Hook::NicXdp => ("reflex_nic", [2, 1, 3]),
        };
        let (action, out) = self.execute(program, frame)?;
        let mut counted = Vec::new();
        for &outcome in Outcome::ALL {
            let now = self.datapath.counters.get(hook, outcome).unwrap();
            let known =
                &mut self.counts[dns_common::verdict::counter_index(hook, outcome) as usize];
            counted.extend((std::mem::replace(known, now)..now).map(|_| outcome));
        }
        assert!(counted.len() <= 1, "{counted:?}");
        let punted = self.datapath.punts.next().map(|item| item.to_vec());
        let verdict = counted.first().map_or(Verdict::Pass, |outcome| outcome.verdict());
        assert_eq!(punted.is_some(), verdict == Verdict::Punt);
        let mut may_shortcut = false;
        match verdict {
            Verdict::Answer => assert_eq!(action, send),
            Verdict::Steer => assert_eq!(action, pass),
            Verdict::Pass => assert_eq!((action, &out[..]), (pass, frame)),
            Verdict::Punt => {
                let (ifindex, copy) = punted.as_ref().unwrap().split_at(PUNT_HEADER_LEN);
                let link = u32::from_ne_bytes(ifindex.try_into().unwrap());
                assert_eq!((action, link & !MAY_SHORTCUT), (consume, IFINDEX));
                may_shortcut = link & MAY_SHORTCUT != 0;
                assert!(
                    frame.starts_with(copy) && Datagram::parse(copy).is_some(),
                    "every punt can be replied to"
                );
            }
        }
        Some(ProgramOutput { outcome: counted.pop(), frame: out, may_shortcut })
    }

    /// Does what the agent does with a punt, and returns the zone's answer if it has one.
    pub fn resolve(&mut self, frame: &[u8]) -> Option<(Query, std::sync::Arc<Answer>)> {
        let mut reply = None;
        for effect in
            cases::collect_effects(&mut self.resolver, &Datagram::parse(frame).unwrap().payload)
        {
            match effect {
                Effect::InsertKernelRecord(question, local) => {
                    self.datapath.records.insert_on_demand(question, local)
                }
                Effect::Reply(client, given) => reply = Some((client.query, given.answer)),
                _ => {}
            }
        }
        reply
    }
}

/// Asserts that `frame` equals the agent's own reply byte for byte, in one of its rotations.
#[track_caller]
pub fn assert_is_agents_reply(
    frame: &[u8],
    to: &[u8],
    query: &Query,
    answer: &Answer,
    ttl: Option<u32>,
) {
    let reply =
        |turn| Datagram::parse(to).unwrap().reply(&answer.render(query, 1232, ttl, turn)).unwrap();
    let turn = (0..answer.address_block().count).find(|&turn| reply(turn) == frame).unwrap_or(0);
    assert_eq!(frame, reply(turn), "{}", query.question);
}
