/* Just enough JSON for a manifest, so that the example needs no library. Errors end the program. */
#include <ctype.h>
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FAIL(...) (fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), exit(1))
#define JSON_MOST_NESTING 16

typedef struct Json {
  char kind;          /* '{', '[', '"', or 'w' for a word: a number, true, false or null */
  const char *key;    /* its name in the object that holds it */
  const char *text;   /* of a string or a word */
  struct Json *items; /* of an object or an array */
  size_t count;
} Json;

typedef struct { const char *file, *start, *at; } JsonReader;

static void *must_have(void *memory) {
  if (!memory) FAIL("out of memory");
  return memory;
}

static void json_expected(const JsonReader *reader, const char *what) {
  FAIL("%s: expected %s at byte %td", reader->file, what, reader->at - reader->start);
}

static int json_takes(JsonReader *reader, char symbol) {
  reader->at += strspn(reader->at, " \t\r\n");
  return *reader->at == symbol && reader->at++;
}

/* Writes a code point as UTF-8, and gives the place after it. */
static char *json_put(char *out, unsigned long point) {
  int more = (point > 0x7f) + (point > 0x7ff) + (point > 0xffff);
  *out++ = (char)("\x00\xc0\xe0\xf0"[more] | point >> 6 * more);
  while (more--) *out++ = (char)(0x80 | (point >> 6 * more & 0x3f));
  return out;
}

static unsigned long json_code_unit(JsonReader *reader) {
  char digits[5] = {0};
  if (strncmp(reader->at, "\\u", 2) || strspn(reader->at + 2, "0123456789abcdefABCDEF") < 4)
    json_expected(reader, "an escape");
  memcpy(digits, reader->at + 2, 4);
  reader->at += 6;
  return strtoul(digits, NULL, 16);
}

/* The rest of a string whose quote has been taken. */
static char *json_string(JsonReader *reader) {
  static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
  const char *end = reader->at, *letter;
  for (; *end != '"'; end += *end == '\\' && end[1] ? 2 : 1)
    if (!*end) json_expected(reader, "a string that ends");
  char *text = must_have(calloc(end - reader->at + 1, 1)), *out = text;
  while (reader->at < end) {
    if (*reader->at != '\\') {
      *out++ = *reader->at++;
    } else if ((letter = strchr(letters, reader->at[1]))) {
      *out++ = meanings[letter - letters];
      reader->at += 2;
    } else {
      unsigned long point = json_code_unit(reader);
      if (point >> 10 == 0xd800 >> 10) /* The first half of a surrogate pair. */
        point = 0x10000 + ((point & 0x3ff) << 10) + (json_code_unit(reader) & 0x3ff);
      out = json_put(out, point);
    }
  }
  reader->at++;
  return text;
}

static Json json_value(JsonReader *reader, const char *key, int depth) {
  if (json_takes(reader, '"')) return (Json){.kind = '"', .key = key, .text = json_string(reader)};
  Json value = {.kind = *reader->at, .key = key};
  if (value.kind != '{' && value.kind != '[') {
    size_t length = strspn(reader->at, "+-.0123456789Eaeflnrstu");
    if (!length) json_expected(reader, "a value");
    value.kind = 'w';
    value.text = memcpy(must_have(calloc(length + 1, 1)), reader->at, length);
    reader->at += length;
    return value;
  }
  if (depth == JSON_MOST_NESTING) json_expected(reader, "less nesting");
  char closer = *reader->at++ == '{' ? '}' : ']';
  for (size_t room = 0; !json_takes(reader, closer); value.count++) {
    if (value.count && !json_takes(reader, ',')) json_expected(reader, "a comma");
    if (value.kind == '{') {
      if (!json_takes(reader, '"')) json_expected(reader, "a key");
      key = json_string(reader);
      if (!json_takes(reader, ':')) json_expected(reader, "a colon");
    }
    if (value.count == room)
      value.items = must_have(realloc(value.items, (room = 2 * room + 4) * sizeof(Json)));
    value.items[value.count] = json_value(reader, key, depth + 1);
  }
  return value;
}

/* The tree is never freed. `file` is for errors. */
static Json json_parse(const char *text, const char *file) {
  JsonReader reader = {file, text, text + 3 * !strncmp(text, "\xef\xbb\xbf", 3)};
  Json value = json_value(&reader, "the manifest", 0);
  if (!json_takes(&reader, '\0')) json_expected(&reader, "the end");
  return value;
}

static const Json *json_find(const Json *object, const char *key) {
  for (size_t i = 0; object->kind == '{' && i < object->count; i++)
    if (!strcmp(object->items[i].key, key)) return &object->items[i];
  return NULL;
}

static const Json *json_get(const Json *object, const char *key, char kind) {
  const Json *value = json_find(object, key);
  if (!value) FAIL("\"%s\" is missing from %s", key, object->key);
  if (value->kind != kind) FAIL("\"%s\" has a value of the wrong kind", key);
  return value;
}

/* A whole number below `stop`. */
static uint64_t json_whole(const Json *value, uint64_t stop) {
  char *end = NULL;
  int digits = value->kind == 'w' && isdigit((unsigned char)*value->text);
  uint64_t number = digits ? strtoull(value->text, &end, 10) : stop;
  if (number >= stop || *end)
    FAIL("\"%s\" must be a whole number below %llu", value->key, (unsigned long long)stop);
  return number;
}

static uint64_t json_number(const Json *object, const char *key, uint64_t stop) {
  return json_whole(json_get(object, key, 'w'), stop);
}

static int json_flag(const Json *object, const char *key) {
  const char *word = json_get(object, key, 'w')->text;
  if (strcmp(word, "true") && strcmp(word, "false")) FAIL("\"%s\" must be true or false", key);
  return *word == 't';
}
