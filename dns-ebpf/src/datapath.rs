//! A packet's way to its one outcome.

use dns_common::{
    hash::record_key,
    maps::{MISSES_STEER, State},
    verdict::{Hook, Outcome, Tally, Verdict, counter_index},
    wire::{PORT, flag},
};

use crate::{
    admission, clock, events,
    headers::{self, Family, PROTOCOL_UDP},
    lookup,
    maps::{self, SCRATCH, STATE},
    packet::Packet,
    proof,
    punt::{self, Refusal},
    query, reply,
    scratch::Scratch,
    sentinel, steer, trace,
};

pub enum Action {
    Continue,
    Consume,
    SendBack,
}

#[inline(always)]
pub fn serve(packet: &impl Packet, hook: Hook) -> Action {
    match outcome(packet, hook).map(Outcome::verdict) {
        Some(Verdict::Answer) => Action::SendBack,
        Some(Verdict::Punt) => Action::Consume,
        Some(Verdict::Steer | Verdict::Pass) | None => Action::Continue,
    }
}

/// `None` for a packet that is not DNS over UDP. Nearly all traffic leaves that way, uncounted.
#[inline(always)]
fn outcome(packet: &impl Packet, hook: Hook) -> Option<Outcome> {
    let (family, PROTOCOL_UDP) = headers::sniff(packet)? else { return None };
    let port = u16::from_be(packet.peek(family.transport() + 2)?);
    let state = STATE.get(0)?;
    if port != PORT && port != state.backend_port {
        return None;
    }
    // SAFETY: the value is this CPU's own, and these hooks do not interrupt one another.
    let scratch = unsafe { &mut *SCRATCH.get_ptr_mut(0)? };
    scratch.ipv6.set(family == Family::V6);

    trace::begin(scratch, state);
    let (Ok(outcome) | Err(outcome)) = decide(packet, hook, scratch, state);
    maps::count(counter_index(hook, outcome));
    if outcome.verdict() == Verdict::Answer {
        let is_denial = scratch.head.flags & flag::RCODE != 0;
        maps::count(if is_denial { Tally::Denied } else { Tally::Affirmed }.index());
    } else {
        events::report(packet, scratch, outcome);
    }
    trace::end(scratch, packet.ifindex(), hook, outcome);
    Some(outcome)
}

/// `Err` is an early pass.
#[inline(always)]
fn decide(
    packet: &impl Packet,
    hook: Hook,
    scratch: &mut Scratch,
    state: &State,
) -> Result<Outcome, Outcome> {
    headers::read(packet, scratch)?;
    clock::update(scratch);
    admission::admit(packet, hook, scratch, state)?;
    query::parse(scratch)?;
    let name_hash = lookup::suffix_hash(scratch, state.seed, 0);
    scratch.key.set(record_key(name_hash, scratch.qtype.get()));

    let (if_steered, otherwise) = if scratch.now_ns >= state.lease_ns {
        if sentinel::is_agent_gone(packet, state) {
            return Err(Outcome::PassAgentGone);
        }
        (Outcome::SteerLeaseLapsed, Outcome::PassLeaseLapsed)
    } else {
        let punted = match find(scratch, state) {
            Some(_) if state.only_observes != 0 => return Err(Outcome::PassObservedHit),
            Some(answered) if reply::make_room(packet, scratch) => {
                headers::note_checksum(scratch, hook);
                reply::build(scratch);
                return headers::send_back(packet, scratch)
                    .map(|()| answered)
                    .ok_or(Outcome::PassNoRoom);
            }
            Some(_) => Some(Outcome::PuntTooBig),
            None => (state.misses != MISSES_STEER).then_some(Outcome::PuntMiss),
        };
        if state.only_observes != 0 {
            return Err(Outcome::PassObservedMiss);
        }
        // Its sender has chosen a backend already.
        if scratch.is_to_backend.get() {
            return Err(Outcome::PassMiss);
        }
        if sentinel::is_agent_gone(packet, state) {
            return Err(Outcome::PassAgentGone);
        }
        match punted.map(|punted| (punted, punt::punt(scratch, packet.ifindex()))) {
            Some((punted, Ok(()))) => return Ok(punted),
            Some((_, Err(Refusal::Budget))) => (Outcome::SteerPuntBudget, Outcome::PassPuntBudget),
            Some((_, Err(Refusal::RingFull))) => (Outcome::SteerRingFull, Outcome::PassRingFull),
            None => (Outcome::SteerMiss, Outcome::PassMiss),
        }
    };
    let may_steer = hook == Hook::Pod
        && scratch.now_ns < state.steer_ns
        && state.only_observes == 0
        && !scratch.is_to_backend.get();
    match packet.as_tc() {
        Some(context) if may_steer && steer::steer(context, scratch, state).is_some() => {
            Ok(if_steered)
        }
        _ => Ok(otherwise),
    }
}

/// Copies the reply into the workspace, and says what kind it is.
#[inline(always)]
fn find(scratch: &mut Scratch, state: &State) -> Option<Outcome> {
    if lookup::find_reply(scratch, state) {
        Some(if scratch.head.expires_ns == 0 { Outcome::AnswerRecord } else { Outcome::AnswerHot })
    } else if proof::deny(scratch, state) {
        reply::name_the_zone(scratch);
        Some(Outcome::AnswerProof)
    } else {
        None
    }
}
