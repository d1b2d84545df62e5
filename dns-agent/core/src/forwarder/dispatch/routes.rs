//! What a change to the routes does to the open questions.

use std::time::Instant;

use super::{Events, Forwarder, ForwarderEvent, end_joining, find_pool};
use crate::{
    forwarder::{attempt::RoutedQuestion, pool::Pool, shares::Origin},
    routes::{Route, RouteServers},
};

impl<W> Forwarder<W> {
    /// A route that stays keeps its budget, and a server that stays keeps its health.
    pub fn set_routes(&mut self, routes: Vec<RouteServers>, now: Instant, events: &mut Events<W>) {
        let mut old = std::mem::take(&mut self.pools);
        for servers in routes {
            let known = old.extract_if(.., |pool| *pool.route() == servers.route).next();
            let mut pool =
                known.unwrap_or_else(|| Pool::new(servers.route.clone(), self.hash_seed, now));
            pool.configure(servers);
            self.pools.push(pool);
        }
        self.advance_where(|_| true, now, events);
        self.poll(now, events);
    }

    /// Starts anew with a route whose servers are now reached in another way. Their health is
    /// forgotten, and what was asked under the node's address is routed again.
    pub fn restart(&mut self, route: &Route, now: Instant, events: &mut Events<W>) {
        find_pool(&mut self.pools, route).into_iter().for_each(|pool| pool.reset_health(now));
        let as_node = |key: &RoutedQuestion| key.route == *route && key.as_pod.is_none();
        let ids = self.timers.iter().map(|&(_, id)| id).filter(|id| as_node(&self.open[id].key));
        for id in Vec::from_iter(ids) {
            let open = self.open.get_mut(&id).expect("it was just listed");
            // The node has no other address, so a reply that is on its way is its clients' best hope.
            if open.needs_whole_reply() && open.waiters.iter().all(|it| it.origin == Origin::Node) {
                open.schedule.is_stopped = true;
                end_joining(&mut self.ids, &open.key, id);
                self.advance(id, now, events);
            } else {
                events.push(ForwarderEvent::RouteRemoved(self.close(id, false, now).1));
            }
        }
        self.poll(now, events);
    }
}
