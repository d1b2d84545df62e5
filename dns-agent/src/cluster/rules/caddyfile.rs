//! The syntax of a Corefile: words, nested blocks, snippets and imports.

use std::{collections::HashMap, fmt, iter::Peekable, vec};

const MAX_DEPTH: usize = 16;
/// Imports can multiply a small file without end.
const MAX_DIRECTIVES: usize = 100_000;

#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    pub file: String,
    pub line: usize,
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} line {}", self.file, self.line)
    }
}

/// A line, with the block that it opens. At the top, the words are a server's zones.
#[derive(Clone, Debug)]
pub struct Directive {
    pub place: Place,
    pub name: String,
    pub arguments: Vec<String>,
    pub block: Vec<Directive>,
}

#[derive(Debug, PartialEq)]
pub enum Error {
    Syntax(Place, &'static str),
    /// It may hold anything.
    UnreadImport(Place),
}

impl fmt::Display for Directive {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        const SHOWN: usize = 120;
        let words = Vec::from_iter(self.words()).join(" ").replace(char::is_control, " ");
        write!(formatter, "{}: {words:.SHOWN$}", self.place)
    }
}

impl Directive {
    pub fn words(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.name).chain(&self.arguments).map(String::as_str)
    }

    pub fn option(&self, name: &str) -> Option<&Self> {
        self.block.iter().find(|option| option.name == name)
    }
}

#[derive(PartialEq)]
enum Token {
    Word(String),
    Open,
    Close,
    EndOfLine,
}

fn tokens(text: &str, place: impl Fn(usize) -> Place) -> Result<Vec<(usize, Token)>, Error> {
    let (mut characters, mut line, mut tokens) =
        (text.trim_start_matches('\u{feff}').chars().peekable(), 1, Vec::new());
    while let Some(first) = characters.next() {
        let token = match first {
            '\n' => Token::EndOfLine,
            _ if first.is_whitespace() => continue,
            '#' => {
                while characters.next_if(|&next| next != '\n').is_some() {}
                continue;
            }
            '"' => {
                let mut word = String::new();
                loop {
                    match characters
                        .next()
                        .ok_or_else(|| Error::Syntax(place(line), "this quote is never closed"))?
                    {
                        '"' => break Token::Word(word),
                        '\\' => word.push(characters.next_if_eq(&'"').unwrap_or('\\')),
                        other => word.push(other),
                    }
                }
            }
            _ => {
                let rest = std::iter::from_fn(|| {
                    characters.next_if(|&next| !next.is_whitespace() && next != '#')
                });
                match String::from_iter(std::iter::once(first).chain(rest)) {
                    word if word == "{" => Token::Open,
                    word if word == "}" => Token::Close,
                    word => Token::Word(word),
                }
            }
        };
        let lines = match &token {
            Token::Word(word) => word.matches('\n').count(),
            other => usize::from(*other == Token::EndOfLine),
        };
        tokens.push((line, token));
        line += lines;
    }
    Ok(tokens)
}

/// `opened` holds the line of each brace that is open.
fn block(
    tokens: &mut Peekable<vec::IntoIter<(usize, Token)>>,
    file: &str,
    opened: &[usize],
) -> Result<Vec<Directive>, Error> {
    let place = |line| Place { file: file.to_owned(), line };
    let (mut directives, mut is_on_line) = (Vec::<Directive>::new(), false);
    while let Some((line, token)) = tokens.next() {
        match (token, directives.last_mut()) {
            // A comma carries a list of zones over to the next line.
            (Token::EndOfLine, last) => {
                is_on_line &= opened.is_empty()
                    && last
                        .is_some_and(|it| it.words().last().is_some_and(|word| word.ends_with(',')))
            }
            (Token::Word(word), Some(last)) if is_on_line => last.arguments.push(word),
            (Token::Word(name), _) => {
                directives.push(Directive {
                    place: place(line),
                    name,
                    arguments: Vec::new(),
                    block: Vec::new(),
                });
                is_on_line = true;
            }
            (Token::Open, Some(last)) if last.block.is_empty() && opened.len() < MAX_DEPTH => {
                last.block = block(tokens, file, &[opened, &[line]].concat())?;
                is_on_line = false;
            }
            (Token::Open, _) => {
                return Err(Error::Syntax(place(line), "this brace belongs to nothing"));
            }
            (Token::Close, _) if opened.is_empty() => {
                return Err(Error::Syntax(place(line), "this brace closes nothing"));
            }
            (Token::Close, _) => return Ok(directives),
        }
    }
    opened.last().map_or(Ok(directives), |&line| {
        Err(Error::Syntax(place(line), "this brace is never closed"))
    })
}

fn parse_file(file: &str, text: &str) -> Result<Vec<Directive>, Error> {
    let tokens = tokens(text, |line| Place { file: file.to_owned(), line })?;
    block(&mut tokens.into_iter().peekable(), file, &[])
}

/// For the pattern of an import, each matching file's name and text. `None` if they cannot be read.
pub type Files<'a> = &'a dyn Fn(&str) -> Option<Vec<(&'a str, &'a str)>>;

struct Importer<'a> {
    files: Files<'a>,
    snippets: HashMap<String, Vec<Directive>>,
    directives: usize,
}

impl Importer<'_> {
    fn expand(
        &mut self,
        directives: Vec<Directive>,
        depth: usize,
    ) -> Result<Vec<Directive>, Error> {
        let mut expanded = Vec::new();
        for mut directive in directives {
            self.directives += 1;
            if depth > MAX_DEPTH || self.directives > MAX_DIRECTIVES {
                return Err(Error::Syntax(directive.place, "the imports never end"));
            }
            if let Some(snippet) =
                directive.name.strip_prefix('(').and_then(|it| it.strip_suffix(')'))
            {
                self.snippets.insert(snippet.to_owned(), directive.block);
            } else if let ("import", [what]) = (directive.name.as_str(), &directive.arguments[..]) {
                let mut imported = self.snippets.get(what).cloned().unwrap_or_default();
                if !self.snippets.contains_key(what) {
                    for (file, text) in
                        (self.files)(what).ok_or(Error::UnreadImport(directive.place))?
                    {
                        imported.extend(parse_file(file, text)?);
                    }
                }
                expanded.extend(self.expand(imported, depth + 1)?);
            } else {
                directive.block = self.expand(directive.block, depth + 1)?;
                expanded.push(directive);
            }
        }
        Ok(expanded)
    }
}

/// The server blocks, with every import put in place.
pub fn parse<'a>(text: &str, files: Files<'a>) -> Result<Vec<Directive>, Error> {
    Importer { files, snippets: HashMap::new(), directives: 0 }
        .expand(parse_file("Corefile", text)?, 0)
}
