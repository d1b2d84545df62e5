//! Resolvers that go through a search list, each in a program that says what it has found.

use std::net::IpAddr;

use crate::{
    namespace::Namespace,
    real_clients::{built_clients, run},
};

pub struct SearchingClient {
    pub title: &'static str,
    command: Vec<String>,
}

/// What an application is given for a name. A lookup that fails has no addresses.
#[derive(Debug, PartialEq)]
pub struct Found {
    pub addresses: Vec<IpAddr>,
    pub canonical_name: Option<String>,
}

impl SearchingClient {
    /// glibc, musl, c-ares, Go and Java.
    pub fn all() -> [Self; 5] {
        let builder = Namespace::default();
        let source = builder.write("search.c", include_str!("../c/search.c"));
        let compiled = |title, compiler: &str, more: &str| {
            let program = source.with_file_name(title).display().to_string();
            let source = source.display();
            builder.run(&format!("{compiler} -Wall -Wextra -Werror -o {program} {source} {more}"));
            Self { title, command: vec![program] }
        };
        let folder = built_clients().display().to_string();
        let java =
            ["java", "-XX:-UsePerfData", "-XX:TieredStopAtLevel=1", "-cp", &folder, "Lookups"];
        [
            compiled("glibc", "gcc", ""),
            compiled("musl", "musl-gcc", "-static"),
            compiled("c-ares", "gcc", "-DARES -Wno-deprecated-declarations -lcares"),
            Self { title: "Go", command: vec![format!("{folder}/lookups-go")] },
            Self { title: "Java", command: java.map(str::to_owned).into() },
        ]
    }

    /// Java always asks `getaddrinfo` for the canonical name, and never shows it.
    pub fn look_up(&self, from: &Namespace, names: &[String], wants_canonical: bool) -> Vec<Found> {
        let mut command = from.command("timeout");
        command.env("LOOKUPS", if wants_canonical { "canonical" } else { "addresses" });
        let output = run(command.arg("30").args(&self.command).args(names));
        let output = output.unwrap_or_else(|error| panic!("{}: {error}", self.title));
        let read = |line: &str| {
            let (addresses, name) = line.split_once('=').unzip();
            let words = addresses.unwrap_or(line).split_whitespace();
            let mut addresses = Vec::from_iter(words.map(|word| word.parse().unwrap()));
            addresses.sort();
            Found { addresses, canonical_name: name.map(|it| it.trim_end_matches('.').to_owned()) }
        };
        let found = Vec::from_iter(output.lines().map(read));
        assert_eq!(found.len(), names.len(), "{}: {output}", self.title);
        found
    }
}
