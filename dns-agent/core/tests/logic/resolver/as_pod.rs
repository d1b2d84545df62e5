//! When cluster DNS is asked under a pod's address, and who may see the reply.

use reflex_core::{
    resolver::{
        ReplySource::{Backend, Cache},
        Sender,
    },
    routes::Arrival,
};

use super::simulation::{Behaviour, Simulation, healthy, ms, silent};

fn senders(simulation: &Simulation) -> Vec<Option<u32>> {
    simulation.sent.iter().map(|attempt| attempt.as_pod).collect()
}

#[test]
fn under_a_rule_about_clients_each_pod_gets_a_reply_of_its_own() {
    let mut simulation = Simulation::with_backends(&[1]);
    simulation
        .set_corefile(".:53 {\nacl {\nblock net 10.9.0.0/16\n}\ncache\nforward . 10.0.0.9\n}");
    simulation.pass(ms(200_000));
    simulation.arrival = Arrival::PermittedPod;
    for pod in [1, 2] {
        simulation.send(pod, "a.example");
    }
    simulation.pass(ms(2));
    assert_eq!(simulation.ask("a.example").source, Some(Backend));
    assert_eq!(senders(&simulation), [Some(1), Some(2), Some(0)]);
    assert_eq!(simulation.hot, []);
}

#[test]
fn what_the_node_had_asked_in_vain_is_asked_again_as_the_pod() {
    let mut simulation = Simulation::with_backends(&[1]);
    simulation.arrival = Arrival::PermittedPod;
    simulation.set(1, silent);
    simulation.send(7, "a.example");
    simulation.set(1, healthy);
    simulation.resolver.set_sender(Sender::PodForReach, simulation.now);
    simulation.pass(ms(2));
    assert_eq!((senders(&simulation), simulation.replies.len()), (vec![None, Some(7)], 1));
}

#[test]
fn once_the_node_is_blocked_its_connection_waits_only_for_a_reply_that_is_on_its_way() {
    let ask_and_block = |behaviour: Behaviour| {
        let mut simulation = Simulation::with_backends(&[1]);
        simulation.ask("first.slow");
        simulation.is_over_tcp = true;
        simulation.set(1, behaviour);
        simulation.send_from_node("second.slow");
        simulation.pass(ms(100));
        simulation.resolver.set_sender(Sender::PodForReach, simulation.now);
        simulation.pass(ms(10_000));
        assert_eq!((simulation.queries_to(1), simulation.replies.len()), (2, 2));
        simulation.replies[1].1
    };
    let answered = ask_and_block(Box::new(healthy));
    assert_eq!((answered.source, answered.took), (Some(Backend), ms(300)));
    let handed_back = ask_and_block(Box::new(silent));
    assert!(handed_back.source.is_none() && handed_back.took < ms(1500), "{handed_back:?}");
}

#[test]
fn where_the_node_may_not_ask_a_pods_reply_is_shared_and_no_other_pod_is_asked_for() {
    for sender in [Sender::PodForReach, Sender::PodForSecrecy] {
        let mut simulation = Simulation::with_backends(&[1, 2]);
        simulation.resolver.set_sender(sender, simulation.now);
        assert_eq!((simulation.ask("a.example").source, simulation.sent.len()), (None, 0));

        simulation.arrival = Arrival::PermittedPod;
        simulation.send(7, "a.example");
        simulation.pass(ms(2));
        assert_eq!(simulation.ask("a.example").source, Some(Cache));
        assert_eq!(senders(&simulation), [Some(7)]);

        simulation.set(1, silent);
        assert!(simulation.worst_of(20, "example") < ms(100), "it still hedges");
    }
}
