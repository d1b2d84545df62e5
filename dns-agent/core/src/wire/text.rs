//! Records as zone text, in printable ASCII whatever they hold.

use hickory_proto::{
    op::ResponseCode,
    rr::{self, RData, Record, RecordType},
};

use super::name::Name;

/// Indexed by response code.
pub const RCODES: [&str; 6] = ["NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED"];

pub fn rcode(code: ResponseCode) -> &'static str {
    RCODES.get(usize::from(u16::from(code))).unwrap_or(&"OTHER")
}

pub fn qtype(qtype: RecordType) -> String {
    match qtype {
        RecordType::Unknown(number) => format!("TYPE{number}"),
        known => known.to_string(),
    }
}

/// Reads a type's mnemonic, such as `aaaa`, in either case.
pub fn parse_qtype(text: &str) -> Option<RecordType> {
    text.to_ascii_uppercase().parse().ok()
}

fn escaped(bytes: &[u8], special: &[u8]) -> String {
    let spell = |&byte: &u8| match byte {
        b' '..=b'~' if !special.contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\{byte:03}"),
    };
    bytes.iter().map(spell).collect()
}

pub fn record(record: &Record, ttl: u32) -> String {
    let (name, qtype) = (Name::from(&record.name), qtype(record.record_type()));
    format!("{name} {ttl} IN {qtype} {}", data(record))
}

/// What follows a record's type.
pub fn data(record: &Record) -> String {
    // hickory would turn punycode into Unicode, and print text as it is.
    let name = |name: &rr::Name| Name::from(name).to_string();
    match &record.data {
        RData::CNAME(target) => name(target),
        RData::NS(target) => name(target),
        RData::PTR(target) => name(target),
        RData::SRV(srv) => {
            format!("{} {} {} {}", srv.priority, srv.weight, srv.port, name(&srv.target))
        }
        RData::TXT(text) => {
            let quoted = text.txt_data.iter().map(|part| format!("\"{}\"", escaped(part, b"\"\\")));
            Vec::from_iter(quoted).join(" ")
        }
        other => escaped(other.to_string().as_bytes(), b""),
    }
}

#[cfg(test)]
mod tests {
    use hickory_proto::rr::rdata;

    use super::*;

    #[test]
    fn bytes_from_the_wire_cannot_reach_a_terminal() {
        let odd = rr::Name::from_labels([&b"a\x1b[2J"[..], b"xn--bcher-kva"]).unwrap();
        let text = |data| record(&Record::from_rdata(odd.clone(), 9, data), 5);
        assert_eq!(
            text(RData::TXT("\x07\"é\n".to_owned().try_into().unwrap())),
            r#"a\027\0912j.xn--bcher-kva. 5 IN TXT "\007\034\195\169\010""#
        );
        let mail = text(RData::MX(rdata::MX::new(1, odd.clone())));
        assert!(mail.bytes().all(|byte| (b' '..=b'~').contains(&byte)), "{mail:?}");
    }
}
