/* Passes on what a kernel printed, and its first failed assert or overflowed queue. */

static size_t log_columns;

/* By the run of a report that a row belongs to, and then by its values. */
static int compare_rows(const void *one, const void *other) {
  const int64_t *a = one, *b = other;
  for (size_t i = 1; i < log_columns; i++)
    if (a[i] != b[i]) return a[i] < b[i] ? -1 : 1;
  return 0;
}

/* Python's format for a value is not applied. */
static void write_value(FILE *file, const char *dtype, int64_t word) {
  double real;
  memcpy(&real, &word, sizeof real);
  if (strstr(dtype, "float")) fprintf(file, "%.*g", strcmp(dtype, "float64") ? 9 : 17, real);
  else if (!strcmp(dtype, "bool")) fputs(word ? "True" : "False", file);
  else fprintf(file, *dtype == 'u' ? "%llu" : "%lld", (long long)word);
}

static void write_row(FILE *file, const Json *message, const int64_t *row) {
  const Json *pieces = json_get(message, "pieces", '[');
  size_t column = 2;
  for (const Json *piece = pieces->items; piece < pieces->items + pieces->count; piece++) {
    if (piece->kind == '"') fputs(piece->text, file);
    else if (column == log_columns) FAIL("a message has more values than its log has columns");
    else write_value(file, json_get(piece, "dtype", '"')->text, row[column++]);
  }
  fputc('\n', file);
}

/* `words` are the `count` of the log's buffer. It tells whether the kernel reported an error. */
static int write_log(const Json *log, int64_t *words, size_t count) {
  const Json *messages = json_get(log, "messages", '[');
  int is_error = !strcmp(json_get(log, "kind", '"')->text, "error");
  log_columns = json_number(log, "columns", count + 1);
  if (log_columns < 3) FAIL("a log needs 3 columns or more");
  uint64_t asked = words[0], room = count / log_columns - 1, kept = asked < room ? asked : room;
  qsort(words + log_columns, kept, log_columns * sizeof *words, compare_rows);
  for (size_t i = 1; i <= kept; i++) {
    const int64_t *row = words + i * log_columns;
    if ((uint64_t)row[0] >= messages->count) FAIL("a log's row names an unknown message");
    const Json *message = &messages->items[row[0]];
    if (is_error) fprintf(stderr, "%s: ", json_get(message, "location", '"')->text);
    write_row(is_error ? stderr : stdout, message, row);
    if (is_error) return 1;
  }
  if (asked > kept) printf("... and %llu more lines\n", (unsigned long long)(asked - kept));
  fflush(stdout);
  return 0;
}
