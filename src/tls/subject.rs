//! A certificate's subject as RabbitMQ spells it, so that the users of its export log in here.

use x509_cert::attr::AttributeTypeAndValue;
use x509_cert::der::asn1::BmpString;
use x509_cert::der::{Tag, Tagged};
use x509_cert::name::Name;

const COMMON_NAME: &str = "2.5.4.3";
/// Any other type is written as its number.
const LABELS: [(&str, &str); 16] = [
    (COMMON_NAME, "CN"),
    ("2.5.4.4", "SN"),
    ("2.5.4.5", "SERIALNUMBER"),
    ("2.5.4.6", "C"),
    ("2.5.4.7", "L"),
    ("2.5.4.8", "ST"),
    ("2.5.4.10", "O"),
    ("2.5.4.11", "OU"),
    ("2.5.4.12", "TITLE"),
    ("2.5.4.42", "GIVENNAME"),
    ("2.5.4.43", "INITIALS"),
    ("2.5.4.44", "GENERATIONQUALIFIER"),
    ("2.5.4.65", "PSEUDONYM"),
    ("0.9.2342.19200300.100.1.1", "UID"),
    ("0.9.2342.19200300.100.1.25", "DC"),
    ("1.2.840.113549.1.9.1", "EMAILADDRESS"),
];

/// The last part comes first, as in RFC 4514. `None` if a value is not text.
pub(super) fn distinguished_name(subject: &Name) -> Option<String> {
    let parts = subject
        .iter_rdn()
        .map(|part| Some(part.iter().map(assignment).collect::<Option<Vec<_>>>()?.join("+")));
    let mut parts = parts.collect::<Option<Vec<_>>>()?;
    parts.reverse();
    Some(parts.join(","))
}

/// Every CN in the certificate's order, unescaped, with commas between them.
pub(super) fn common_name(subject: &Name) -> Option<String> {
    let names = subject.iter().filter(|it| it.oid.to_string() == COMMON_NAME);
    Some(names.map(text).collect::<Option<Vec<_>>>()?.join(","))
}

fn assignment(attribute: &AttributeTypeAndValue) -> Option<String> {
    let number = attribute.oid.to_string();
    let label = LABELS.iter().find(|(known, _)| *known == number).map_or(&*number, |it| it.1);
    Some(format!("{label}={}", escaped(&text(attribute)?)))
}

fn text(AttributeTypeAndValue { value, .. }: &AttributeTypeAndValue) -> Option<String> {
    let bytes = value.value();
    match value.tag() {
        Tag::Utf8String | Tag::PrintableString | Tag::Ia5String => {
            str::from_utf8(bytes).ok().map(Into::into)
        }
        // A TeletexString is read as Latin-1.
        Tag::TeletexString => Some(bytes.iter().copied().map(char::from).collect()),
        Tag::BmpString => Some(value.decode_as::<BmpString>().ok()?.to_string()),
        _ => None,
    }
}

fn escaped(value: &str) -> String {
    let spelt = |(index, byte): (usize, u8)| match byte {
        b'#' if index == 0 => r"\#".into(),
        b' ' if index == 0 || index == value.len() - 1 => r"\ ".into(),
        b'"' | b'+' | b',' | b';' | b'<' | b'>' | b'\\' => format!(r"\{}", char::from(byte)),
        ..b' ' | b'~'.. => format!(r"\{byte:02X}"),
        _ => char::from(byte).into(),
    };
    value.bytes().enumerate().map(spelt).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn respelt(subject: &str) -> Option<String> {
        distinguished_name(&subject.parse().unwrap())
    }

    #[test]
    fn several_common_names_are_joined_in_the_certificates_order() {
        let subject = "CN=alice,CN=Users,DC=example".parse().unwrap();
        assert_eq!(common_name(&subject).unwrap(), "Users,alice");
        assert_eq!(distinguished_name(&subject).unwrap(), "CN=alice,CN=Users,DC=example");
    }

    #[test]
    fn types_have_rabbitmqs_labels_or_else_their_numbers() {
        let spelt = respelt("1.2.840.113549.1.9.1=a@b.test,2.5.4.42=Ann,STREET=High,CN=a+UID=7");
        assert_eq!(spelt.unwrap(), "EMAILADDRESS=a@b.test,GIVENNAME=Ann,2.5.4.9=High,CN=a+UID=7");
    }

    #[test]
    fn separators_and_all_but_plain_ascii_are_escaped() {
        assert_eq!(escaped("#Müller, a+b ~#\n "), r"\#M\C3\BCller\, a\+b \7E#\0A\ ");
    }

    #[test]
    fn each_kind_of_string_gives_the_same_name_and_other_values_none() {
        for encoded in ["0c02c3bc", "1401fc", "1e0200fc"] {
            assert_eq!(respelt(&format!("CN=#{encoded}")).unwrap(), r"CN=\C3\BC");
        }
        assert_eq!(respelt("CN=#020101,O=Acme"), None);
    }
}
