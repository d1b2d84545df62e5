//! The searches that are under way, and the queries that wait for them.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    history::{History, Past},
    reply,
    search::Search,
    step::{A, AAAA, State, Step, TYPES, type_of},
    verdict::{Verdict, Waiting, judge},
};
use crate::{
    forwarder::{Origin, Shares},
    resolver::{
        effect::{Client, Effect, HotReply, REFRESH_LEAD},
        serving::Resolver,
    },
    routes::Arrival,
    search_list::SearchList,
    wire::{Name, Query, Question},
};

/// After this long the pod takes the long way. That loses no time, because its queries join the
/// questions that are out, and it keeps a slow step from timing out twice.
const PATIENCE: Duration = Duration::from_millis(300);
const MAX_WAITING: usize = 2048;
/// Once needless questions have used up the budget, steps are taken in turn for this long.
const IN_TURN_FOR: Duration = Duration::from_secs(1);

/// Who has asked the resolver.
pub enum Asker<C> {
    Client(C),
    Search(StepId),
}

#[derive(Clone, Copy)]
pub struct StepId {
    search: u64,
    step: usize,
    qtype: usize,
}

/// What has become of the queries that could have had a shortcut, here in the agent.
#[derive(Clone, Copy, Default)]
pub struct ShortcutCounts {
    pub taken: u64,
    pub declined: u64,
}

/// It stands between the resolver and its caller, and takes the replies to its own questions.
pub struct Shortcuts<C> {
    searches: BTreeMap<u64, Search<C>>,
    by_first_step: HashMap<(Origin, Name), u64>,
    last_id: u64,
    /// When patience with each search ends, in order.
    deadlines: VecDeque<(Instant, u64)>,
    shares: Shares,
    history: History,
    in_turn_until: Option<Instant>,
    effects: VecDeque<Effect<C>>,
    pub counts: ShortcutCounts,
}

impl<C> Default for Shortcuts<C> {
    fn default() -> Self {
        Self {
            searches: BTreeMap::new(),
            by_first_step: HashMap::new(),
            last_id: 0,
            deadlines: VecDeque::new(),
            shares: Shares::new(MAX_WAITING),
            history: History::default(),
            in_turn_until: None,
            effects: VecDeque::new(),
            counts: ShortcutCounts::default(),
        }
    }
}

impl<C> Shortcuts<C> {
    /// Takes the place of `Resolver::ask`. `list` is set if the query may get a shortcut.
    pub fn ask(
        &mut self,
        resolver: &mut Resolver<Asker<C>>,
        client: Client<C>,
        list: Option<&Arc<SearchList>>,
        now: Instant,
    ) {
        let Query { question, is_unusual, is_over_tcp, .. } = &client.query;
        let is_fit =
            question.qtype.is_ip_addr() && question.is_plain() && !is_unusual && !is_over_tcp;
        let Some(list) = list.filter(|_| is_fit) else {
            return resolver.ask(client.with_channel(Asker::Client), now);
        };
        let key = (client.origin, question.name.clone());
        let open = self.by_first_step.get(&key).copied();
        let past = self.history.get(list, &question.name);
        let is_late = past.may_have_twin(type_of(question), now);
        if open.is_none() && past.is_doubted(now) {
            return self.decline(resolver, client, now);
        }
        if resolver.is_behind() || !self.shares.try_take(client.origin, 1) {
            open.into_iter().for_each(|id| self.finish(resolver, id, Verdict::InDoubt, now));
            self.doubt(list, &key.1, now);
            return self.decline(resolver, client, now);
        }
        if let Some((id, search)) = open.and_then(|id| Some((id, self.searches.get_mut(&id)?))) {
            search.clients.push(client);
            search.is_late |= is_late;
            return self.advance(resolver, id, now);
        }
        let Some(names) = list.steps(&question.name) else {
            self.shares.give_back(client.origin, 1);
            return self.decline(resolver, client, now);
        };
        let mut search = Search {
            list: list.clone(),
            names,
            steps: Vec::new(),
            clients: vec![client],
            is_late,
            likely_end: past.last_step,
            is_overdue: false,
            changes: 0,
            revision: resolver.routes().revision(),
        };
        search.read_steps(resolver, now);
        self.last_id += 1;
        self.searches.insert(self.last_id, search);
        self.by_first_step.insert(key, self.last_id);
        self.deadlines.push_back((now + PATIENCE, self.last_id));
        self.advance(resolver, self.last_id, now);
    }

    /// Takes the place of `Resolver::next_effect`.
    pub fn next_effect(
        &mut self,
        resolver: &mut Resolver<Asker<C>>,
        now: Instant,
    ) -> Option<Effect<C>> {
        loop {
            if let Some(effect) = self.effects.pop_front() {
                return Some(effect);
            }
            let (step, state) = match resolver.next_effect()? {
                Effect::Reply(client, reply) => match whose(client) {
                    Ok(client) => return Some(Effect::Reply(client, reply)),
                    Err(step) => (step, State::of_reply(reply)),
                },
                Effect::HandBack(client) => match whose(client) {
                    Ok(client) => return Some(Effect::HandBack(client)),
                    Err(step) => (step, State::Failed),
                },
                Effect::NoReply(client) => match whose(client) {
                    Ok(client) => return Some(Effect::NoReply(client)),
                    Err(step) => (step, State::Failed),
                },
                Effect::Send(attempt) => return Some(Effect::Send(attempt)),
                Effect::InsertKernelRecord(question, local) => {
                    return Some(Effect::InsertKernelRecord(question, local));
                }
                Effect::InsertHotReply(hot) => return Some(Effect::InsertHotReply(hot)),
                Effect::RemoveShortcut(name, list) => {
                    return Some(Effect::RemoveShortcut(name, list));
                }
                Effect::HealthChanged { route, server, health } => {
                    return Some(Effect::HealthChanged { route, server, health });
                }
                Effect::Audit(notice) => return Some(Effect::Audit(notice)),
            };
            let search = self.searches.get_mut(&step.search);
            if let Some(asked) = search.and_then(|search| search.steps.get_mut(step.step)) {
                asked.lookups[step.qtype].state = state;
                self.advance(resolver, step.search, now);
            }
        }
    }

    /// When `poll` next has something to do.
    pub fn wakes_at(&self) -> Option<Instant> {
        self.deadlines.front().map(|&(at, _)| at)
    }

    pub fn poll(&mut self, resolver: &mut Resolver<Asker<C>>, now: Instant) {
        let is_over = |searches: &BTreeMap<_, _>, (at, id): &(Instant, u64)| {
            *at <= now || !searches.contains_key(id)
        };
        while let Some((_, id)) = self.deadlines.pop_front_if(|it| is_over(&self.searches, it)) {
            match self.searches.get_mut(&id) {
                // It waits for the last step as long as it would on the long way.
                Some(search) if search.is_late => {
                    search.is_overdue = true;
                    self.advance(resolver, id, now);
                }
                _ => self.finish(resolver, id, Verdict::InDoubt, now),
            }
        }
    }

    /// The kernel's shortcut for a name is in use and about to expire. If that is because some
    /// servers' replies are, those are asked for again, and it gives way to whatever they say.
    pub fn refresh(
        &mut self,
        resolver: &mut Resolver<Asker<C>>,
        first: &Name,
        list: &Arc<SearchList>,
        now: Instant,
    ) {
        for name in list.steps(first).unwrap_or_default() {
            let step = Step::new(name, resolver, Arrival::Hook, now);
            for (at, qtype) in TYPES.into_iter().enumerate() {
                let expires_at = step.known(at).and_then(|known| known.expires_at);
                if expires_at.is_some_and(|at| at <= now + 2 * REFRESH_LEAD) {
                    resolver.refresh(&Question::new(step.name.clone(), qtype), now);
                    self.effects.push_back(Effect::RemoveShortcut(first.clone(), list.clone()));
                }
            }
            if step.is_last() {
                break;
            }
        }
    }

    fn advance(&mut self, resolver: &mut Resolver<Asker<C>>, id: u64, now: Instant) {
        let Some(search) = self.searches.get_mut(&id) else { return };
        if search.revision != resolver.routes().revision() {
            return self.finish(resolver, id, Verdict::InDoubt, now);
        }
        if search.changes != resolver.changes() {
            search.read_steps(resolver, now);
        }
        let verdict = judge(&search.steps, search.waiting());
        if verdict != Verdict::Open {
            return self.finish(resolver, id, verdict, now);
        }
        if let Some((clients, verdict)) = search.take_ready() {
            let Some(search) = self.searches.remove(&id) else { return };
            let is_doubted = self.reply(resolver, &search, clients, verdict, now);
            self.searches.insert(id, search);
            return match is_doubted {
                true => self.finish(resolver, id, Verdict::InDoubt, now),
                false => self.advance(resolver, id, now),
            };
        }
        // A is asked for every query, because some servers deny a name that only lacks AAAA.
        let types = if search.waiting() == Waiting::OnlyA { 1 } else { TYPES.len() };
        let is_in_turn = self.in_turn_until.is_some_and(|until| now < until);
        let Client { query, origin, arrival, .. } = &search.clients[0];
        for (at, step) in search.steps.iter_mut().enumerate() {
            for (qtype, lookup) in step.lookups.iter_mut().enumerate().take(types) {
                if let (State::Unknown, Some(forward), false) =
                    (&lookup.state, &lookup.forward, lookup.was_sent)
                {
                    let query = Query { question: forward.question.clone(), ..query.clone() };
                    let channel = Asker::Search(StepId { search: id, step: at, qtype });
                    resolver
                        .ask(Client { query, origin: *origin, arrival: *arrival, channel }, now);
                    lookup.was_sent = true;
                }
            }
            let is_awaited = step.known(A).is_none();
            let may_end = step.lookups[A].may_end_search || search.likely_end == Some(at);
            if step.is_last() || is_awaited && (is_in_turn || may_end) {
                break;
            }
        }
    }

    fn finish(
        &mut self,
        resolver: &mut Resolver<Asker<C>>,
        id: u64,
        verdict: Verdict,
        now: Instant,
    ) {
        let Some(mut search) = self.searches.remove(&id) else { return };
        self.by_first_step.remove(&(search.clients[0].origin, search.names[0].clone()));
        self.charge_needless(resolver, &search.steps, now);
        let clients = std::mem::take(&mut search.clients);
        self.reply(resolver, &search, clients, verdict, now);
    }

    /// `clients` have been taken out of the search. Returns whether the name is now in doubt.
    fn reply(
        &mut self,
        resolver: &mut Resolver<Asker<C>>,
        search: &Search<C>,
        clients: Vec<Client<C>>,
        verdict: Verdict,
        now: Instant,
    ) -> bool {
        let (origin, first) = (clients[0].origin, &search.names[0]);
        clients.iter().for_each(|_| self.shares.give_back(origin, 1));
        let (steps, replies) = match verdict {
            // At step zero the name itself exists.
            Verdict::EndsAt(last @ 1..) if search.list.is_taken_by_all(last) => {
                let steps = &search.steps[..=last];
                (steps, [A, AAAA].map(|qtype| reply::build(steps, qtype, resolver.routes())))
            }
            _ => (&[][..], [None, None]),
        };
        let fits = replies.iter().flatten().all(|it| reply::fits(&steps[0], &it.answer));
        // Without a cache, the pod's own queries would repeat the questions each time.
        let mut sent = search.steps.iter().flat_map(|step| &step.lookups).filter(|it| it.was_sent);
        let is_in_vain = verdict == Verdict::NoAddress
            && sent
                .any(|it| it.forward.as_ref().is_some_and(|it| resolver.cached(it, now).is_none()));
        // A late query gains nothing from a denial, unless its twin is here to be denied with it.
        let mut types = clients.iter().chain(&search.clients).map(|it| it.query.question.qtype);
        let is_alone = types.all(|it| it == clients[0].query.question.qtype);
        let is_short = fits || search.is_late && is_alone;
        for client in clients {
            let question = &client.query.question;
            let Some(reply) = replies[type_of(question)].clone().filter(|_| is_short) else {
                self.decline(resolver, client, now);
                continue;
            };
            let validity =
                reply.ttl.filter(|_| fits).and_then(|ttl| reply::validity(steps, ttl, now));
            if reply.answer.is_positive() {
                let until = validity.as_ref().map_or(now, |&(until, _)| until);
                let note =
                    |past: &mut Past| past.note_given(type_of(question), steps.len() - 1, until);
                self.history.edit(&search.list, first, note);
            }
            self.effects.extend(validity.map(|(expires_at, scopes)| {
                Effect::InsertHotReply(HotReply {
                    question: question.clone(),
                    answer: reply.answer.clone(),
                    expires_at,
                    ttl_surplus: 0,
                    scopes,
                    origin,
                    search: Some(search.list.clone()),
                })
            }));
            self.counts.taken += 1;
            self.effects.push_back(Effect::Reply(client, reply));
        }
        let is_doubted = verdict == Verdict::InDoubt || !fits || is_in_vain;
        if is_doubted {
            self.doubt(&search.list, first, now);
        }
        is_doubted
    }

    /// No client would have asked the questions beyond the step that has ended the search.
    fn charge_needless(&mut self, resolver: &mut Resolver<Asker<C>>, steps: &[Step], now: Instant) {
        let beyond = steps.iter().skip_while(|step| !step.known(A).is_some_and(|it| it.exists()));
        let sent = beyond.skip(1).flat_map(|step| &step.lookups).filter(|it| it.was_sent);
        for forward in sent.filter_map(|lookup| lookup.forward.as_ref()) {
            if !resolver.spend_budget_of(&forward.route, now) {
                self.in_turn_until = Some(now + IN_TURN_FOR);
            }
        }
    }

    fn doubt(&mut self, list: &Arc<SearchList>, first: &Name, now: Instant) {
        self.history.edit(list, first, |past| past.doubt(now));
        self.effects.push_back(Effect::RemoveShortcut(first.clone(), list.clone()));
    }

    fn decline(&mut self, resolver: &mut Resolver<Asker<C>>, client: Client<C>, now: Instant) {
        self.counts.declined += 1;
        resolver.ask(client.with_channel(Asker::Client), now);
    }
}

fn whose<C>(client: Client<Asker<C>>) -> Result<Client<C>, StepId> {
    let Client { query, origin, arrival, channel } = client;
    match channel {
        Asker::Client(channel) => Ok(Client { query, origin, arrival, channel }),
        Asker::Search(step) => Err(step),
    }
}
