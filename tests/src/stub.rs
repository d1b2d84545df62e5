//! Lookups through the real stub resolvers of glibc and musl.

use std::{fmt, net::IpAddr, path::PathBuf, time::Duration};

use crate::{namespace::Namespace, scripted::address_of};

#[derive(Clone, Copy, Debug)]
pub enum Libc {
    Glibc,
    Musl,
}

pub struct Lookup {
    pub name: String,
    pub took: Duration,
    /// The sorted addresses. Empty if the lookup failed.
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone)]
pub struct StubResolver(PathBuf);

impl StubResolver {
    pub fn build(libc: Libc) -> Self {
        let builder = Namespace::default();
        let source = builder.write("lookups.c", include_str!("../c/lookups.c"));
        let program = source.with_extension("");
        let compiler = if matches!(libc, Libc::Musl) { "musl-gcc -static" } else { "gcc" };
        builder.run(&format!(
            "{compiler} -Wall -Wextra -Werror -pthread -o {} {}",
            program.display(),
            source.display()
        ));
        Self(program)
    }

    /// Starts a lookup every `gap`, whether or not the last has ended.
    pub fn look_up_concurrently(
        &self,
        from: &Namespace,
        names: &[String],
        gap: Duration,
    ) -> Vec<Lookup> {
        self.run(from, names, &gap.as_micros().to_string())
    }

    /// Starts each lookup when the last has ended.
    pub fn look_up_serially(&self, from: &Namespace, names: &[String]) -> Vec<Lookup> {
        self.run(from, names, "")
    }

    fn run(&self, from: &Namespace, names: &[String], gap: &str) -> Vec<Lookup> {
        let output = from.run_with(&format!("{} {gap}", self.0.display()), &names.join("\n"));
        let read = |line: &str| {
            let mut words = line.split(' ');
            let name = words.next().unwrap().to_owned();
            let micros = words.next().unwrap().parse().unwrap();
            let mut addresses = Vec::from_iter(words.map(|word| word.parse().unwrap()));
            addresses.sort();
            Lookup { name, took: Duration::from_micros(micros), addresses }
        };
        let lookups = Vec::from_iter(output.lines().map(read));
        assert_eq!(lookups.len(), names.len());
        lookups
    }

    pub fn addresses(&self, from: &Namespace, name: &str) -> String {
        let lookup = self.look_up_concurrently(from, &[name.to_owned()], Duration::ZERO).remove(0);
        Vec::from_iter(lookup.addresses.iter().map(IpAddr::to_string)).join(" ")
    }

    /// Looks up outside names that no cache has seen.
    pub fn measure_lookups(&self, from: &Namespace, count: usize, gap: Duration) -> LookupStats {
        let lookups = self.look_up_concurrently(from, &generate_names(count), gap);
        LookupStats::of(
            lookups
                .iter()
                .map(|lookup| (lookup.addresses == [address_of(&lookup.name)], lookup.took)),
        )
    }
}

pub fn generate_names(count: usize) -> Vec<String> {
    let batch: u32 = rand::random();
    (0..count).map(|number| format!("host-{batch:x}-{number}.example.")).collect()
}

#[derive(Clone, Copy, Debug, Default)]
pub struct LookupStats {
    pub lookups: usize,
    pub failed: usize,
    pub worst: Duration,
}

impl LookupStats {
    /// Sums up lookups, given whether each succeeded and how long it took.
    pub fn of(results: impl IntoIterator<Item = (bool, Duration)>) -> Self {
        let add = |sum: Self, (is_good, took): (bool, Duration)| Self {
            lookups: sum.lookups + 1,
            failed: sum.failed + usize::from(!is_good),
            worst: sum.worst.max(took),
        };
        results.into_iter().fold(Self::default(), add)
    }
}

impl fmt::Display for LookupStats {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .pad(&format!("{} of {} fail, worst {:.1?}", self.failed, self.lookups, self.worst))
    }
}
