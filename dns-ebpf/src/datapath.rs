//! Takes a packet through each stage, and decides its outcome.

use dns_common::{
    hash::record_key,
    maps::{
        AGENT_HOP_LIMIT, MISSES_AS_CLIENT, MISSES_BY_ZONE, MISSES_STEER, PERMIT_ASSUMED,
        PERMIT_GRANTED, PERMIT_IDLE, State, ZONE_PRIVATE, zone_steers,
    },
    verdict::{AnyHook, Outcome, Tally, Verdict},
    wire::flag,
};

use crate::{
    admission, clock, events, exchanges,
    headers::{self, Family, PROTOCOL_TCP, PROTOCOL_UDP},
    lookup,
    maps::{self, SCRATCH, STATE},
    miss_zones,
    packet::Packet,
    proof,
    punt::{self, PuntError},
    query, reply,
    scratch::{Form, Scratch},
    sentinel, shortcut, steer, streams, trace,
};

pub enum Action {
    Continue,
    Consume,
    SendBack,
}

/// `link` tells the hook from others of its kind.
#[inline(always)]
pub fn process_packet(packet: &impl Packet, hook: AnyHook, link: u32) -> Action {
    // In a closure, the hooks would share this code, and each would carry the others' stacks.
    let Some((family, protocol, state)) = find_query(packet, hook, link) else {
        return Action::Continue;
    };
    let action = match hook {
        _ if protocol == PROTOCOL_TCP => handle_segment(packet, hook, family, link, state),
        AnyHook::Pod => handle_pod_query(packet, family, link, state),
        AnyHook::Node => handle_node_query(packet, family, link, state),
        _ => handle_query(packet, hook, family, link, state),
    };
    action.unwrap_or(Action::Continue)
}

/// Returns `None` for a packet that is not for a DNS port, which is nearly all traffic, for TCP from
/// other hosts, and for the agent's own queries from a pod or from the node.
#[inline(always)]
fn find_query(
    packet: &impl Packet,
    hook: AnyHook,
    link: u32,
) -> Option<(Family, u8, &'static State)> {
    let kind @ (family, protocol) = headers::classify_packet(packet)?;
    let takes_tcp = matches!(hook, AnyHook::Pod | AnyHook::Node);
    if protocol != PROTOCOL_UDP && !(takes_tcp && protocol == PROTOCOL_TCP) {
        return None;
    }
    let [from, to] = packet.read_at::<[u16; 2]>(family.transport_offset())?;
    let state = STATE.get(0)?;
    if hook == AnyHook::Pod && headers::is_dns_port(from, state) {
        exchanges::note_reply_from_pod(packet, kind, link, to);
    }
    let is_query = headers::is_dns_port(to, state)
        && match hook {
            AnyHook::Pod => exchanges::note_query(packet, kind, link, from).is_none(),
            AnyHook::Node if protocol == PROTOCOL_UDP => {
                headers::read_hop_limit(packet, family)? != AGENT_HOP_LIMIT
            }
            _ => true,
        };
    is_query.then_some((family, if takes_tcp { protocol } else { PROTOCOL_UDP }, state))
}

#[inline(always)]
fn handle_segment(
    packet: &impl Packet,
    hook: AnyHook,
    family: Family,
    link: u32,
    state: &State,
) -> Option<Action> {
    if streams::take_segment(packet, hook, family, link, state) {
        return Some(Action::Consume);
    }
    if state.traces != 0 && headers::read_hop_limit(packet, family)? != AGENT_HOP_LIMIT {
        trace::trace_segment(packet.as_tc()?, link, hook);
    }
    None
}

/// This is a function of its own, so that its stack is not added to that of TCP's.
#[inline(never)]
fn handle_node_query(
    packet: &impl Packet,
    family: Family,
    link: u32,
    state: &State,
) -> Option<Action> {
    handle_query(packet, AnyHook::Node, family, link, state)
}

/// Both programs for pods share this code. What it costs the verifier depends on how it is compiled,
/// and a copy of it can cost several times as much.
#[inline(never)]
fn handle_pod_query(
    packet: &impl Packet,
    family: Family,
    link: u32,
    state: &State,
) -> Option<Action> {
    handle_query(packet, AnyHook::Pod, family, link, state)
}

/// Handles a query, and counts and traces its outcome.
#[inline(always)]
fn handle_query(
    packet: &impl Packet,
    hook: AnyHook,
    family: Family,
    link: u32,
    state: &State,
) -> Option<Action> {
    // SAFETY: the value is this CPU's own, and these hooks do not interrupt one another.
    let scratch = unsafe { &mut *SCRATCH.get_ptr_mut(0)? };
    scratch.ipv6.set(family == Family::V6);
    scratch.link.set(link);

    trace::start_trace(scratch, state);
    let (Ok(outcome) | Err(outcome)) = decide_outcome(packet, hook, scratch, state);
    maps::increment_counter(hook.counter_index(outcome));
    if outcome.verdict() == Verdict::Answer {
        let is_denial = scratch.head.flags & flag::RCODE != 0;
        maps::increment_counter(if is_denial { Tally::Denied } else { Tally::Affirmed }.index());
    } else {
        events::log_outcome(packet, scratch, outcome);
    }
    trace::finish_trace(packet, scratch, hook, outcome);
    Some(match outcome.verdict() {
        Verdict::Answer => Action::SendBack,
        Verdict::Punt => Action::Consume,
        Verdict::Steer | Verdict::Pass => Action::Continue,
    })
}

/// Answers, punts or steers the query. `Err` holds the outcome of a query that passes early.
#[inline(always)]
fn decide_outcome(
    packet: &impl Packet,
    hook: AnyHook,
    scratch: &mut Scratch,
    state: &State,
) -> Result<Outcome, Outcome> {
    headers::parse_datagram(packet, scratch)?;
    clock::update(scratch);
    admission::admit_query(packet, hook, scratch, state)?;
    query::parse(scratch)?;
    if scratch.form.get() == Form::Unusual && !is_private(scratch, state) {
        return Err(Outcome::PassUnsupported);
    }
    scratch.list_id.set(0);
    if hook == AnyHook::Pod {
        shortcut::recognize(scratch, state);
    }
    let is_checked = matches!(hook, AnyHook::Pod | AnyHook::Node);
    if is_checked && scratch.permit.get() < PERMIT_ASSUMED && state.only_observes == 0 {
        return hold_for_check(packet, scratch, state).ok_or(Outcome::PassNoPermit);
    }
    let name_hash = lookup::hash_suffix(scratch, state.seed, 0);
    scratch.key.set(record_key(name_hash, scratch.qtype.get()));
    shortcut::switch_key(scratch);

    let (if_steered, if_passed) = if scratch.now_ns >= state.lease_ns {
        if sentinel::is_agent_gone(packet, scratch, state) {
            return Err(Outcome::PassAgentGone);
        }
        (Outcome::SteerLeaseLapsed, Outcome::PassLeaseLapsed)
    } else {
        let punted = match find_answer(scratch, state) {
            Some(_) if state.only_observes != 0 => match reply::frame_len(scratch) {
                Some(_) => return Err(Outcome::PassObservedHit),
                None => None,
            },
            Some(answered) if reply::frame_len(scratch).is_some_and(|len| packet.resize(len)) => {
                headers::prepare_checksums(scratch, hook);
                reply::build(scratch);
                return headers::write_reply(packet, scratch)
                    .map(|()| answered)
                    .ok_or(Outcome::PassNoRoom);
            }
            Some(_) => Some(Outcome::PuntTooBig),
            None => (!is_steered(scratch, state)).then_some(Outcome::PuntMiss),
        };
        if state.only_observes != 0 {
            return Err(Outcome::PassObservedMiss);
        }
        if scratch.passes_misses.get() {
            return Err(Outcome::PassMiss);
        }
        if sentinel::is_agent_gone(packet, scratch, state) {
            return Err(Outcome::PassAgentGone);
        }
        match punted.map(|punted| (punted, punt::punt_query(scratch))) {
            Some((punted, Ok(()))) => return Ok(punted),
            Some((_, Err(PuntError::Budget))) => {
                (Outcome::SteerPuntBudget, Outcome::PassPuntBudget)
            }
            Some((_, Err(PuntError::RingFull))) => (Outcome::SteerRingFull, Outcome::PassRingFull),
            None => (Outcome::SteerMiss, Outcome::PassMiss),
        }
    };
    if scratch.now_ns >= state.steer_ns || state.only_observes != 0 || scratch.passes_misses.get() {
        return Ok(if_passed);
    }
    // A private name has no ordinary path. It waits for the agent, or is lost if there is no room.
    if is_private(scratch, state) {
        let _ = punt::punt_query(scratch);
        return Ok(Outcome::PuntMiss);
    }
    match packet.as_tc() {
        Some(context)
            if hook == AnyHook::Pod
                && !scratch.is_to_backend.get()
                && steer::steer_query(context, scratch, state).is_some() =>
        {
            Ok(if_steered)
        }
        _ => Ok(if_passed),
    }
}

/// Punts the query of a pod that has no permit. Returns `None` if the query has to pass.
#[inline(always)]
fn hold_for_check(packet: &impl Packet, scratch: &mut Scratch, state: &State) -> Option<Outcome> {
    let is_held = scratch.permit.get() == PERMIT_IDLE && scratch.now_ns < state.lease_ns
        || is_private(scratch, state);
    if !is_held || sentinel::is_agent_gone(packet, scratch, state) {
        return None;
    }
    punt::punt_query(scratch).ok().map(|()| Outcome::PuntAwaitsCheck)
}

/// Whether the name must be kept from cluster DNS. That ends with steering, when the agent is taken
/// for lost.
#[inline(always)]
fn is_private(scratch: &mut Scratch, state: &State) -> bool {
    scratch.now_ns < state.steer_ns && miss_zones::look_up(scratch) == ZONE_PRIVATE
}

#[inline(always)]
fn is_steered(scratch: &mut Scratch, state: &State) -> bool {
    match state.misses {
        MISSES_STEER => true,
        _ if scratch.permit.get() == PERMIT_GRANTED => false,
        MISSES_AS_CLIENT => true,
        MISSES_BY_ZONE => miss_zones::look_up(scratch) & zone_steers(scratch.qtype.get()) != 0,
        _ => false,
    }
}

/// Copies the stored reply into the scratch space, and returns the outcome for answering with it.
#[inline(always)]
fn find_answer(scratch: &mut Scratch, state: &State) -> Option<Outcome> {
    if scratch.form.get() != Form::Plain || scratch.may_be_direct.get() {
        None
    } else if lookup::find_reply(scratch, state) {
        Some(if scratch.head.expires_ns == 0 { Outcome::AnswerRecord } else { Outcome::AnswerHot })
    } else if scratch.list_id.get() == 0 && proof::prove_nxdomain(scratch, state) {
        reply::point_soa_at_zone(scratch);
        Some(Outcome::AnswerProof)
    } else {
        None
    }
}
